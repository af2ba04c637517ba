"""Loading only a part of each weight, for a rank that holds a shard of the model.

A *partial* weight has its full shape, but only the rank's own rows have been written. The system gives no memory to the
other rows, which read as zeros. So peft and FSDP2 see an ordinary model on the CPU, which has the size of a shard.
"""

import contextlib
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from infra.processes import give_back_free_memory


class Shard(NamedTuple):
    """The part of each weight that one of several ranks holds. As in FSDP2, it is a run of the weight's rows."""

    rank: int
    ranks: int

    def rows(self, length: int) -> slice:
        size = math.ceil(length / self.ranks)
        return slice(min(self.rank * size, length), min((self.rank + 1) * size, length))

    def partial(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a partial copy of the tensor."""
        copy, rows = untouched_zeros(tensor.shape, dtype), self.rows(len(tensor))
        copy[rows] = tensor.detach()[rows]
        return copy


def untouched_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return zeros on the CPU that take memory only where they are written."""
    pages = mmap.mmap(-1, max(1, shape.numel()) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel that has no huge pages refuses this.
            pages.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page would give memory to the rows around the written ones.
    return torch.frombuffer(pages, dtype=dtype)[: shape.numel()].view(shape)


@contextlib.contextmanager
def partial_weights(shard: Shard, dtype: torch.dtype) -> Iterator[None]:
    """Within the block, each weight that this thread gives to a module is at once replaced by a partial copy."""
    thread, done = threading.get_ident(), WeakIdKeyDictionary()

    def replace(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and not parameter.is_meta and parameter.dim() and parameter not in done:
            parameter.data = shard.partial(parameter, dtype if parameter.is_floating_point() else parameter.dtype)
            done[parameter] = True
            give_back_free_memory()  # malloc may fail to reuse the whole weights that it has freed, and keep them all.

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # The threads of transformers would read the whole model ahead.
    with nn.modules.module.register_module_parameter_registration_hook(replace):
        yield
    give_back_free_memory()


@contextlib.contextmanager
def posing_as_fp32(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's weights are fp32 zeros. peft gives an adapter the type of the layer under it."""
    values = [(parameter, parameter.data) for parameter in model.parameters() if parameter.is_floating_point()]
    for parameter, _ in values:
        parameter.data = untouched_zeros(parameter.shape, torch.float32)
    try:
        yield
    finally:
        for parameter, own in values:
            parameter.data = own
