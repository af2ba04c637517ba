"""The config as the roles use it."""

import os
from pathlib import Path
from typing import Any, NoReturn

from infra.errors import InputError
from infra.settings.agents import agents_of
from infra.settings.pools import choose_mode, pools_of
from infra.settings.schema import DataSettings, ModelSettings, RewardSettings, Settings, TrainerSettings


class Config:
    """Settings and the file that they came from. Asking for a section that is missing is an InputError."""

    def __init__(self, settings: Settings, path: Path) -> None:
        self.settings, self.path = settings, path
        self.run, self.seed, self.redis = settings.run, settings.seed, settings.redis
        self.rollout, self.scoring = settings.rollout, settings.scoring
        self.pools = pools_of(settings)
        if settings.trainer and settings.trainer.eval_checkpoints and settings.data and not settings.data.eval:
            raise InputError("trainer.eval_checkpoints: there is nothing to evaluate on. Add data.eval")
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
        """Roles that take turns cannot run ahead of each other."""
        trainer = self.settings.trainer or self._missing("trainer: {steps: N}")
        return trainer.model_copy(update={"max_staleness": 0}) if self.mode.colocate else trainer

    @property
    def search(self) -> list[str]:
        """Where a user's module may be, if it is not installed."""
        return [str(self.path.absolute().parent), os.getcwd()]

    def changed(self, **sections: Any) -> "Config":
        return Config(self.settings.model_copy(update=sections), self.path)

    def require(self, *sections: str) -> None:
        for section in sections:
            getattr(self, section)

    def _missing(self, example: str) -> NoReturn:
        raise InputError(f"{self.path}: this command needs the section `{example.partition(':')[0]}`. Add `{example}`")
