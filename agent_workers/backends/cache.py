"""A cache of keys and values that has room for further tokens. transformers' own copies itself for each new token."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_ROOM = 64
"""The number of tokens by which a full cache grows."""


class _RoomyLayer(DynamicLayer):
    """One layer's cache. Its `keys` and `values` are views of the filled part of larger tensors."""

    _view: Tensor | None = None
    _stores: list[Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        old: list[Any] = [self.keys, self.values]
        start, stop = old[0].shape[-2], old[0].shape[-2] + key_states.shape[-2]
        # `keys` is another tensor once the batch's rows have been reordered.
        if old[0] is not self._view or stop > self._stores[0].shape[-2]:
            self._stores = [torch.nn.functional.pad(tensor, (0, 0, 0, stop - start + _ROOM)) for tensor in old]
        for store, new in zip(self._stores, (key_states, value_states), strict=True):
            store[..., start:stop, :] = new
        keys, values = (store[..., :stop, :] for store in self._stores)
        self.keys, self.values, self._view = keys, values, keys
        return keys, values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._view, self._stores = None, []


def make_room(cache: Any) -> None:
    """Let the layers of full attention in a filled cache take new tokens in place. Other layers stay as they are."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.is_initialized:
            layer.__class__ = _RoomyLayer
