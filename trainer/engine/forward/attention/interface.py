"""The attention function that transformers calls in each layer. It gets the pack's plan as a keyword argument."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from infra.models.forward.positions import chunk_size_of, query_temperatures
from trainer.engine.forward.attention.kernels import Kernel
from trainer.engine.forward.attention.tiled import Visibility, tiled_attention
from trainer.engine.forward.pack import Pack

_OVER_SDPA, _OVER_EAGER = "rewardstream", "rewardstream_eager"


class AttentionPlan:
    """How the layers compute the attention of one pack."""

    def __init__(self, pack: Pack, kernels: Sequence[Kernel], device: torch.device) -> None:
        self._pack, self._kernels, self._device = pack, kernels, device
        self._visibilities: dict[tuple[int | None, int | None], Visibility] = {}

    def arguments(self) -> dict[str, Any]:
        """Returns the model's keyword arguments. The dummy mask keeps transformers from building one."""
        return {"attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self._device), "attention_plan": self}

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """`options` are the keyword arguments that transformers gives to any attention function."""
        positions = self._pack.positions
        if (by_position := query_temperatures(layer, positions)) is not None:
            # The model has gone by each token's index in the row.
            correction = by_position / query_temperatures(layer, np.arange(len(positions)))
            query = query * torch.tensor(correction[:, None], dtype=torch.float32, device=query.device)
        visibility = self._visibility(options.get("sliding_window"), chunk_size_of(layer))
        terms = {"scale": options.get("scaling"), "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
        return tiled_attention(query, key, value, visibility, self._kernels, **terms)

    def _visibility(self, window: int | None, chunk: int | None) -> Visibility:
        if (window, chunk) not in self._visibilities:
            positions = self._pack.positions
            horizons = positions - window + 1 if window else positions // chunk * chunk if chunk else 0 * positions
            self._visibilities[window, chunk] = Visibility(self._pack, horizons, self._device)
        return self._visibilities[window, chunk]


def accept_plans(model: Any) -> None:
    """Make the model follow an `AttentionPlan`. A call without a plan computes what it did before."""
    is_eager = model.config.get_text_config()._attn_implementation in ("eager", _OVER_EAGER)
    model.set_attn_implementation(_OVER_EAGER if is_eager else _OVER_SDPA)


def _attend(
    without_plan: Callable[..., Any],
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_plan: AttentionPlan | None = None,
    **options: Any,
) -> Any:
    if attention_plan is None:
        return without_plan(layer, query, key, value, attention_mask, **options)
    return attention_plan.attend(layer, query, key, value, options), None


def _own_eager_attention(layer: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    """Each architecture of transformers has its eager attention in its own module, under this name."""
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *arguments, **options)


AttentionInterface.register(_OVER_SDPA, partial(_attend, sdpa_attention_forward))
AttentionMaskInterface.register(_OVER_SDPA, sdpa_mask)
AttentionInterface.register(_OVER_EAGER, partial(_attend, _own_eager_attention))
AttentionMaskInterface.register(_OVER_EAGER, eager_mask)
