"""The flags that make a vLLM server compute a model as the trainer does."""

from typing import Any

from infra.models.pretrained import Pretrained
from infra.models.support import context_length, has_towers, longrope_boundary, model_context, publishes_adapter
from infra.settings.schema import LoraSettings, RolloutSettings

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # `--max-lora-rank` takes only certain values.


def model_flags(model: Pretrained, rollout: RolloutSettings, lora: LoraSettings | None) -> list[str]:
    """Return the flags for a server of `model.base`. A starting adapter arrives with the first publication."""
    flags = ["--language-model-only"] if has_towers(model.config) else []
    if rollout.dtype:
        flags += ["--dtype", rollout.dtype]
    if rollout.max_length or longrope_boundary(model.config):
        flags += ["--max-model-len", str(rollout.max_length or context_length(model.config, rollout))]
    if lora and publishes_adapter(model, rollout, lora):
        flags += _lora_flags(_largest_rank(model.adapter) if model.adapter else lora.rank)
    return flags


def teacher_flags(model: Pretrained, rollout: RolloutSettings) -> list[str]:
    """Return the flags for a server of `model.base` that scores the student's tokens under the name `model.name`."""
    flags = ["--language-model-only"] if has_towers(model.config) else []
    # vLLM holds the logits of all the prompt tokens of one batch, in memory that it has not set aside for them.
    flags += ["--max-num-batched-tokens", "2048"]
    boundary = longrope_boundary(model.config)
    if (length := context_length(model.config, rollout)) and (rollout.max_length or boundary):
        can_grow = length not in (model_context(model.config), boundary)  # Each request generates one more token.
        flags += ["--max-model-len", str(length + can_grow)]
    if model.adapter:
        flags += [*_lora_flags(_largest_rank(model.adapter)), "--lora-modules", f"{model.name}={model.name}"]
    return flags


def _largest_rank(adapter: dict[str, Any]) -> int:
    return int(max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()]))


def _lora_flags(rank: int) -> list[str]:
    max_rank = next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)
    return ["--enable-lora", "--max-lora-rank", str(max_rank)]
