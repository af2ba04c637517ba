"""Declares every config key, with its type and default. docs/configuration.md explains the keys."""

from infra.settings.schema.data import Columns, DataSettings, Source
from infra.settings.schema.rollout import AgentSettings, GatewaySettings, ModelSettings, RolloutSettings
from infra.settings.schema.root import ENV_PREFIX, RedisSettings, Settings
from infra.settings.schema.scoring import (
    RESERVED_REWARD_NAMES,
    PoolSettings,
    RewardSettings,
    ScoringSettings,
    ServeSettings,
)
from infra.settings.schema.servers import ServerSettings
from infra.settings.schema.trainer import LoraSettings, TrainerSettings

__all__ = [
    "ENV_PREFIX",
    "RESERVED_REWARD_NAMES",
    "AgentSettings",
    "Columns",
    "DataSettings",
    "GatewaySettings",
    "LoraSettings",
    "ModelSettings",
    "PoolSettings",
    "RedisSettings",
    "RewardSettings",
    "RolloutSettings",
    "ScoringSettings",
    "ServeSettings",
    "ServerSettings",
    "Settings",
    "Source",
    "TrainerSettings",
]
