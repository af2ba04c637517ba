"""The top level of the config, with the section `redis`."""

from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from infra.settings.schema.data import DataSettings
from infra.settings.schema.rollout import AgentSettings, ModelSettings, RolloutSettings
from infra.settings.schema.scoring import RESERVED_REWARD_NAMES, RewardSettings, ScoringSettings, ServeSettings
from infra.settings.schema.trainer import TrainerSettings
from infra.settings.schema.values import AbsolutePath, Integer, Number, Section

ENV_PREFIX = "REWARDSTREAM_"
_EXPAND_SHORT_FORM = BeforeValidator(lambda value: {"use": value} if isinstance(value, str) else value)


class RedisSettings(Section):
    """The section `redis`: the server through which the roles communicate."""

    url: SecretStr | None = None
    lease: Number = Field(default=30.0, ge=0.5)


class Settings(BaseSettings):
    """The whole config. Any section may be missing, because a command needs only the sections that it uses."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        case_sensitive=True,
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        env_parse_none_str="null",
    )

    run: str = "default"
    output: AbsolutePath | None = None
    seed: Integer = Field(default=0, ge=0)
    redis: RedisSettings = RedisSettings()
    model: ModelSettings | None = None
    data: DataSettings | None = None
    rollout: RolloutSettings = RolloutSettings()
    agents: dict[str, Annotated[AgentSettings, _EXPAND_SHORT_FORM]] = {}
    rewards: dict[str, Annotated[RewardSettings, _EXPAND_SHORT_FORM]] = {}
    scoring: ScoringSettings = ScoringSettings()
    serve: ServeSettings = ServeSettings()
    trainer: TrainerSettings | None = None

    @field_validator("run")
    @classmethod
    def _check_run_name(cls, run: str) -> str:
        if not run[:1].isalnum() or not all(character.isalnum() or character in "._-" for character in run):
            raise ValueError("a run's name starts with a letter or digit, and has only those and . _ -")
        return run

    @field_validator("rewards")
    @classmethod
    def _check_reward_names(cls, rewards: dict[str, RewardSettings]) -> dict[str, RewardSettings]:
        if taken := sorted(RESERVED_REWARD_NAMES.intersection(rewards)):
            raise ValueError(f"a reward cannot be named {taken[0]!r}, because eval/{taken[0]} is a metric of its own")
        return rewards
