"""Where tokens may be placed in a batch or a pack without changing what a model computes for them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from infra.models.support import longrope_boundary, uses_long_factors
from infra.settings.schema import RolloutSettings


def attends_to_everything(model: Any, length: int) -> bool:
    """Whether, in a sequence of this length, each token sees all earlier ones, and only by attention.

    Only then may tokens be placed anywhere, with a mask and position ids to say how they belong together. A sliding
    window goes by a token's index in the row, and a convolution or a recurrent state ignores the mask.
    """
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if not window or length <= window:
        kinds.discard("sliding_attention")
    return (
        bool(model.is_backend_compatible())
        and not getattr(model, "_is_stateful", False)
        and kinds <= {"full_attention"}
    )


def allows_left_padding(model: Any, length: int) -> bool:
    """Whether rows may be padded on the left, in a batch that grows to this length.

    Llama 4 scales its attention from `floor_scale` tokens on, and counts the padding among them.
    """
    config = model.config.get_text_config()
    return not getattr(config, "attn_temperature_tuning", False) or length < config.floor_scale


def query_temperatures(layer: Any, positions: NDArray[np.intp]) -> Any:
    """Return the factors by which an attention layer of Llama 4 scales its queries, or None for any other layer."""
    if not getattr(layer, "attn_temperature_tuning", False) or layer.use_rope:
        return None
    return 1 + layer.attn_scale * np.log1p((positions + 1) // layer.floor_scale)


def chunk_size_of(layer: Any) -> int | None:
    """Return the length of the chunks within which an attention layer attends, if it has chunked attention."""
    size = getattr(getattr(layer, "config", None), "attention_chunk_size", None)
    return size if size and layer.config.layer_types[layer.layer_idx] == "chunked_attention" else None


def fix_rope_factors(model: Any, rollout: RolloutSettings) -> None:
    """If the run's context needs LongRoPE's long factors, use them for every sequence.

    transformers chooses by the longest row of each forward pass. So a token's position embedding would depend on its
    neighbours in the batch, and the cache would mix both kinds.
    """
    if not uses_long_factors(model.config, rollout):
        return
    for rotary in model.modules():
        if getattr(rotary, "rope_type", None) == "longrope":
            # One call with a position beyond the boundary makes the module switch to the long factors.
            beyond = torch.tensor([[longrope_boundary(model.config)]], device=model.device)
            rotary(beyond.float(), beyond)
            rotary.rope_type = "default"  # With this type, the module keeps its current frequencies.
