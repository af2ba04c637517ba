"""The sections that say how samples are scored: `rewards`, `scoring` and `serve`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from infra.messages.types import DEFAULT_POOL, MAX_GROUP_SIZE
from infra.settings.builtin_rewards import reward_traits
from infra.settings.schema.servers import ServerSettings
from infra.settings.schema.values import Devices, Integer, Name, Number, Section, Text, as_list

RESERVED_REWARD_NAMES = frozenset({"mean", "failed"})


class RewardSettings(Section):
    """One entry of the section `rewards`: a reward's code, its weight, and how it is run."""

    use: Text
    weight: Number = 1.0
    timeout: Number = Field(default=30.0, gt=0)
    kwargs: dict[str, Any] = {}
    data_sources: Annotated[list[str], BeforeValidator(as_list)] = []
    scope: Literal["sample", "group"] | None = None
    processes: Integer = Field(default=1, ge=1)
    concurrency: Integer = Field(default=256, ge=1)
    batch_size: Integer = Field(default=128, ge=1)
    memory_mb: Integer | None = Field(default=None, ge=1)
    cache: bool = False
    pool: Name = DEFAULT_POOL
    server: ServerSettings | None = None
    uses_gpu: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_defaults_of_builtin(cls, values: Any) -> Any:
        return {**reward_traits(str(values.get("use"))).defaults, **values} if isinstance(values, dict) else values

    @property
    def runs_a_model(self) -> bool:
        """Whether the reward runs a model in the reward worker itself, on the pool's device."""
        if self.uses_gpu is not None:
            return self.uses_gpu
        return reward_traits(self.use).is_model and self.server is None

    def applies_to(self, data_source: str | None) -> bool:
        """Return whether the reward scores rows from this source. A CSV file's names have lost their outer spaces."""
        sources = self.data_sources
        return not sources or data_source in sources or any(data_source == name.strip() for name in sources)


class _CommonPoolSettings(Section):
    """The keys that every pool has. The default pool has them directly under `scoring`."""

    workers: Integer = Field(default=1, ge=1)
    devices: Devices = []
    manager: Text = "weighted"
    manager_kwargs: dict[str, Any] = {}


class PoolSettings(_CommonPoolSettings):
    """One entry of `scoring.pools`: a pool's workers, devices and manager."""

    shadow: bool = False


class ScoringSettings(_CommonPoolSettings):
    """The section `scoring`: the default pool's keys, the other pools, and what applies to all pools."""

    mode: Literal["auto", "stream", "colocate"] = "auto"
    pools: dict[Name, PoolSettings] = {}
    cache_size: Integer = Field(default=100_000, ge=1)


class ServeSettings(Section):
    """The section `serve`: who may call the HTTP API, and with how much at a time."""

    tokens: dict[Name, SecretStr] = {}
    max_samples: Integer = Field(default=MAX_GROUP_SIZE, ge=1)
    patience: Number = Field(default=120.0, gt=0)

    @property
    def team_tokens(self) -> list[tuple[str, str]]:
        """Each token, after its team. A team may have several, with commas between them, while it changes over."""
        texts = ((team, text.get_secret_value()) for team, text in self.tokens.items())
        return [(team, token.strip()) for team, text in texts for token in text.split(",")]

    @model_validator(mode="after")
    def _check_tokens(self) -> "ServeSettings":
        owners: dict[str, str] = {}
        for team, token in self.team_tokens:
            if not re.fullmatch("[!-~]+", token):
                raise ValueError(f"a token of {team} is empty, or has a space or a character outside ASCII")
            if owners.setdefault(token, team) != team:
                raise ValueError(f"the teams {owners[token]} and {team} have the same token. Give each its own")
        return self
