"""Evaluates a checkpoint or a model with the same producer and workers as a run, on a Redis of its own."""

import asyncio
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from infra.errors import InputError, RunError
from infra.messages.types import Progress
from infra.output import OutputFolder, atomically, paths_by_step
from infra.settings.config import Config
from infra.settings.schema import RedisSettings
from infra.streams.broker import Broker
from infra.tasks import race, run_blocking
from infra.weights.store import open_weight_store
from rewardstream.configs import without_shadow_pools
from rewardstream.launcher.model_servers import start_servers
from rewardstream.launcher.producer import make_producer
from rewardstream.launcher.redis_server import connected
from rewardstream.launcher.reward_workers import start_reward_workers
from rewardstream.launcher.supervisor import Supervisor
from trainer.batches.groups import Group
from trainer.batches.reader import GroupReader
from trainer.lease import TrainerLease
from trainer.reporting.archive import write_archive
from trainer.reporting.metrics import eval_metrics

_PUBLICATION_ID = "checkpoint"


def find_checkpoint(config: Config, step: int | None) -> int:
    """Return the step of the checkpoint to evaluate, by default the newest. Raises InputError if there is none."""
    _check_can_evaluate(config)
    kept = sorted(number for number, _ in paths_by_step(OutputFolder(config.output).checkpoints))
    if not kept or step not in (None, *kept):
        there = (
            f"It has checkpoints of the steps {', '.join(map(str, kept))}"
            if kept
            else "It has none yet. --model evaluates any model"
        )
        raise InputError(f"there is no such checkpoint in {config.output}. {there}")
    return kept[-1] if step is None else step


async def evaluate(config: Config, step: int, name: str, show: Callable[[str], None]) -> dict[str, Any]:
    """Evaluate a checkpoint, and return the metrics.

    The metrics are also written to `offline/NAME.json` in the output folder, and the answers to `offline/NAME.jsonl`.
    """
    output = OutputFolder(config.output)
    publish = partial(_publish_checkpoint, config, output.checkpoints / f"{step:06d}")
    return await _evaluate(config, step, publish, output.offline / name, show)


async def evaluate_model(config: Config, model: str, name: str, show: Callable[[str], None]) -> dict[str, Any]:
    """Evaluate any model or adapter in place of the run's policy. Its files go to `baselines/`, with the step 0."""
    _check_can_evaluate(config)
    config = config.changed(model=config.model.model_copy(update={"name": model}))
    publish = partial(_publish_model, config)
    return await _evaluate(config, 0, publish, OutputFolder(config.output).baselines / name, show)


def _check_can_evaluate(config: Config) -> None:
    config.require("model", "data", "rewards", "trainer")
    if not config.data.eval:
        raise InputError(f"{config.path}: there is nothing to evaluate on. Add data.eval")


async def _evaluate(
    config: Config, step: int, publish: Callable[[Path], None], stem: Path, show: Callable[[str], None]
) -> dict[str, Any]:
    """Evaluate the weights that `publish` puts into a folder. `stem` is the path of the results, without a suffix."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".eval-", dir=stem.parent) as scratch:
        isolated = _isolated_config(config, Path(scratch))
        with open_weight_store(isolated.output).writing(_PUBLICATION_ID) as folder:
            await run_blocking(publish, folder)
        async with connected(isolated, None, show) as (broker, redis_supervisor), Supervisor(show) as supervisor:
            answering = asyncio.ensure_future(_answer(isolated, step, broker, supervisor))
            await race(answering, redis_supervisor.failure(), supervisor.failure())
    groups = answering.result()
    line = eval_metrics(step, groups, config.trainer.pass_mark)
    if errors := [score for group in groups for _, score in group if score.status == "failed"]:
        summary = f"{len(errors)} samples failed. The first: {errors[0].error}\n{errors[0].traceback or ''}".rstrip()
        if len(errors) > config.trainer.max_failed * sum(map(len, groups)):
            raise RunError(summary)
        show(summary)
    write_archive(Path(f"{stem}.jsonl"), step, groups)
    with atomically(Path(f"{stem}.json")) as draft:
        draft.write_text(json.dumps(line) + "\n")
    return line


async def _answer(config: Config, step: int, broker: Broker, supervisor: Supervisor) -> list[Group]:
    """Generate and score an answer to every held-out prompt. This function takes the trainer's part in the protocol."""
    from agent_workers.worker import AgentWorker

    producer = await run_blocking(make_producer, config)
    served = await start_servers(config, supervisor)
    await start_reward_workers(served, broker, supervisor)
    worker = AgentWorker(served, broker, config.search)
    await worker.start()
    await broker.create_groups(broker.keys.training_groups(config.pools))
    reader = GroupReader(broker, lambda meta: True, lambda score: None)
    never = asyncio.Event()

    async def collect() -> list[Group]:
        return await reader.groups([("eval", step, number) for number in range(len(producer.held_out))]) or []

    async with TrainerLease(broker) as lease:
        await lease.publish(Progress(policy_version=step, weights=_PUBLICATION_ID, phase="eval"))
        collecting = asyncio.ensure_future(collect())
        await race(collecting, producer.serve(broker), worker.serve(never), reader.serve(never), lease.keep())
    return collecting.result()


def _isolated_config(config: Config, output: Path) -> Config:
    """Return a config that shares no Redis, output folder, weight store or policy server with the run.

    It generates with transformers, because the run's vLLM servers hold the run's current weights.
    """
    config = without_shadow_pools(config)
    return config.changed(
        output=output,
        redis=RedisSettings(),
        data=config.data.model_copy(update={"train": config.data.eval}),
        rollout=config.rollout.model_copy(update={"backend": "transformers", "urls": [], "workers": 1}),
        trainer=config.trainer.model_copy(update={"weights_url": None}),
        scoring=config.scoring.model_copy(update={"mode": "stream"}),
    )


def _publish_model(config: Config, folder: Path) -> None:
    """Put the weights of the config's model into `folder` as a publication. An adapter is merged into its base."""
    from infra.models.loading import CPU, best_device, load_model
    from infra.models.parts import text_parameters
    from infra.weights.tensors import published_dtype, save_weights

    model = load_model(config.model.name, CPU, published_dtype(config.rollout, best_device()), "--model")
    save_weights({name: weight.detach().contiguous() for name, weight in text_parameters(model).items()}, folder)


def _publish_checkpoint(config: Config, checkpoint: Path, folder: Path) -> None:
    """Put a checkpoint's weights into `folder` as a publication. The trainer may then remove the checkpoint."""
    from safetensors.torch import load_file

    from infra.weights.tensors import save_adapter
    from trainer.engine.lora import checkpoint_config

    if not (parts := list(checkpoint.glob("model-*.safetensors"))):
        raise InputError(f"the checkpoint {checkpoint} is gone. Raise trainer.keep_checkpoints")
    if lora := config.trainer.lora:
        tensors = {name: tensor for part in parts for name, tensor in load_file(part).items()}
        save_adapter(tensors, checkpoint_config(checkpoint, lora), folder)
    else:
        for part in parts:
            os.link(part, folder / part.name)
