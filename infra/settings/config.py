"""`Config`, through which the roles read their settings."""

import os
from pathlib import Path
from typing import Any, NoReturn

from infra.errors import InputError
from infra.settings.agents import agents_of
from infra.settings.builtin_rewards import BUILTIN_REWARDS
from infra.settings.pools import choose_mode, pools_of
from infra.settings.schema import DataSettings, ModelSettings, RewardSettings, Settings, TrainerSettings
from infra.settings.teachers import check_sampling_for_teachers


class Config:
    """Validated settings, the file that they came from, and what follows from them: the pools, agents and mode.

    A command needs only some sections. Reading a missing section, such as `config.trainer`, raises an InputError that
    says what to add. `config.settings.trainer` is None instead.
    """

    def __init__(self, settings: Settings, path: Path, run_steps: int = 0) -> None:
        self.settings, self.path = settings, path
        self.run_steps = settings.trainer.steps if settings.trainer else run_steps
        """The run's `trainer.steps`, or 0. A copy without the trainer keeps it, since rewards may depend on it."""
        self.run, self.seed, self.redis = settings.run, settings.seed, settings.redis
        self.rollout, self.scoring = settings.rollout, settings.scoring
        self.pools = pools_of(settings)
        if settings.trainer and settings.trainer.eval_checkpoints and settings.data and not settings.data.eval:
            raise InputError("trainer.eval_checkpoints: there is nothing to evaluate on. Add data.eval")
        if settings.trainer and settings.rollout.group_size == 1 and not _may_score_tokens(settings):
            raise InputError(
                "rollout.group_size: a group of 1 has no baseline, and needs a reward for each token, like `teacher`"
            )
        check_sampling_for_teachers(settings)
        self.agents = agents_of(settings)
        self.mode = choose_mode(settings, self.pools)
        self.output = settings.output or path.absolute().parent / "runs" / settings.run

    @property
    def model(self) -> ModelSettings:
        return self.settings.model or self._missing("model: {name: MODEL}")

    @property
    def data(self) -> DataSettings:
        return self.settings.data or self._missing("data: {train: FILE}")

    @property
    def rewards(self) -> dict[str, RewardSettings]:
        return self.settings.rewards or self._missing("rewards: {NAME: {use: REWARD}}")

    @property
    def trainer(self) -> TrainerSettings:
        """The trainer's settings. In colocate mode generation cannot run ahead, so `max_staleness` is 0."""
        trainer = self.settings.trainer or self._missing("trainer: {steps: N}")
        return trainer.model_copy(update={"max_staleness": 0, "lookahead": None}) if self.mode.colocate else trainer

    @property
    def search(self) -> list[str]:
        """The folders in which to look for a user's module that is not installed."""
        return [str(self.path.absolute().parent), os.getcwd()]

    def changed(self, **sections: Any) -> "Config":
        """Return a copy of the config in which the given sections are replaced."""
        return Config(self.settings.model_copy(update=sections), self.path, self.run_steps)

    def require(self, *sections: str) -> None:
        """Raise InputError if one of the named sections is missing."""
        for section in sections:
            getattr(self, section)

    def _missing(self, example: str) -> NoReturn:
        raise InputError(f"{self.path}: this command needs the section `{example.partition(':')[0]}`. Add `{example}`")


def _may_score_tokens(settings: Settings) -> bool:
    """Whether a reward may return a `PerToken`. What a user's reward returns is not known before it runs."""
    traits = [BUILTIN_REWARDS.get(reward.use) for reward in settings.rewards.values()]
    return not traits or any(each is None or each.reads_tokens for each in traits)
