"""Copying metrics to TensorBoard and Weights & Biases. A tracker's error never stops a run that has begun."""

import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Protocol

from infra.errors import InputError
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.settings.redaction import without_secrets
from trainer.reporting.metrics import Metrics

log = logging.getLogger(__name__)


class _Tracker(Protocol):
    """A service that displays metrics."""

    def write(self, step: int, values: Metrics) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    """The tracker that writes TensorBoard's event files into the output folder."""

    def __init__(self, config: Config, run_id: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(OutputFolder(config.output).tensorboard))

    def write(self, step: int, values: Metrics) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WandB:
    """The tracker for Weights & Biases. A resumed run continues under the same id there."""

    def __init__(self, config: Config, run_id: str) -> None:
        import wandb

        # Rewards, agents and vLLM's command line are left out, because their settings may hold secrets.
        settings = config.settings.model_dump(
            include={"model", "seed", "trainer", "rollout"}, exclude={"rollout": {"args", "command"}}
        )
        project = os.environ.get("WANDB_PROJECT", "rewardstream")
        quiet = wandb.Settings(console="off", x_disable_meta=True)  # Our command line may hold a password.
        self._run = wandb.init(
            project=project,
            name=config.run,
            id=run_id,
            resume="allow",
            dir=config.output,
            config=without_secrets(settings),
            settings=quiet,
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: Metrics) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


_TRACKERS: dict[str, Callable[[Config, str], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WandB}


def check_installed(config: Config) -> None:
    """Raises InputError if the package of a configured tracker is missing."""
    for name in config.trainer.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"trainer.trackers: {name} is not installed. Run `pip install {name}`")


class Trackers:
    """The trackers that `trainer.trackers` names. Every method blocks."""

    def __init__(self, config: Config, run_id: str) -> None:
        """Raises InputError if a tracker cannot start."""
        self._trackers: dict[str, _Tracker] = {}
        for name in config.trainer.trackers:
            try:
                self._trackers[name] = _TRACKERS[name](config, run_id)
            except Exception as error:
                raise InputError(f"trainer.trackers: {name} cannot start: {error}") from error

    def write(self, line: Metrics) -> None:
        values = {key: value for key, value in line.items() if key != "step" and value is not None}
        self._each(lambda tracker: tracker.write(line["step"], values))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())

    def _each(self, act: Callable[[_Tracker], None]) -> None:
        for name, tracker in self._trackers.items():
            try:
                act(tracker)
            except Exception as error:
                log.warning("%s has missed some metrics: %s", name, error)
