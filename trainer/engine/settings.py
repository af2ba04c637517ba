"""The settings that the engine is loaded with."""

from dataclasses import dataclass, field
from pathlib import Path

from infra.settings.attention import AttentionName
from infra.settings.config import Config
from infra.settings.schema import RolloutSettings, TrainerSettings


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The part of the config that every rank needs. It is sent between the ranks, so it holds no secrets."""

    model: str
    output: Path
    rollout: RolloutSettings
    trainer: TrainerSettings
    attention: AttentionName = "auto"
    seed: int = 0
    search: list[str] = field(default_factory=list)
    """The folders in which the module of a user's loss may be."""
    checkpoint: Path | None = None
    """The checkpoint to resume from."""

    @classmethod
    def of(cls, config: Config, checkpoint: Path | None) -> "EngineSettings":
        rollout = config.rollout.model_copy(update={"args": [], "command": []})
        return cls(
            model=config.model.name,
            output=config.output,
            rollout=rollout,
            trainer=for_other_ranks(config.trainer),
            attention=config.model.attention,
            seed=config.seed,
            search=config.search,
            checkpoint=checkpoint,
        )


def for_other_ranks(trainer: TrainerSettings) -> TrainerSettings:
    """Returns the settings without their credentials, since the connections between ranks are not encrypted."""
    return trainer.model_copy(update={"weights_url": None})
