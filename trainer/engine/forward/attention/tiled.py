"""Attention over a pack, as the sum of its tiles. Only the inputs, the output and one number a query are kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.engine.forward.attention.kernels import EAGER, Kernel, Operands
from trainer.engine.forward.attention.tiles import Tile, tiles_of
from trainer.engine.forward.pack import Pack


class Visibility:
    """Which tokens of a pack see which, in the layers that have one and the same window."""

    def __init__(self, pack: Pack, horizons: NDArray[np.intp], device: torch.device) -> None:
        """Token i sees those of its ancestors whose position is at least `horizons[i]`."""
        self.tiles = tiles_of(pack, horizons)
        columns = np.stack([np.arange(len(pack.ids)), pack.subtree_ends, pack.positions, horizons])
        self._indexes, self._ends, self._positions, self._horizons = torch.tensor(columns, device=device)

    def mask(self, tile: Tile) -> Tensor | None:
        """Builds a tile's mask anew, because all masks together could grow with the square of the length."""
        if tile.kind != "masked":
            return None
        queries, keys = self._indexes[tile.queries, None], tile.keys
        is_descendant = (queries >= self._indexes[keys]) & (queries < self._ends[keys])
        is_near: Tensor = self._horizons[tile.queries, None] <= self._positions[keys]
        return is_near.logical_and_(is_descendant)


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    kernels: Sequence[Kernel],
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes tensors of the shape [1, heads, tokens, head size], and returns [1, tokens, heads, head size].

    A head's *sink* is one more score in each of its softmaxes, which has no value.
    """
    device, value_size = query.device.type, value.shape[-1]
    is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_mixed else value.dtype
    scale, size = scale or query.shape[-1] ** -0.5, max(query.shape[-1], value_size)

    def prepared(tensor: Tensor) -> Tensor:
        """The kernels need one head size, but under latent attention the values have a smaller one."""
        if tensor.shape[-1] < size:
            tensor = torch.nn.functional.pad(tensor, (0, size - tensor.shape[-1]))
        return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).to(dtype)

    inputs = map(prepared, (query, key, value))
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        output: Tensor = _TiledAttention.apply(*inputs, sinks, visibility, kernels, scale, softcap)  # type: ignore[no-untyped-call]
    return output if value_size == size else output[..., :value_size].contiguous()


class _TiledAttention(torch.autograd.Function):
    """The joining of tiles, with its gradient. Sums over tiles are in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        visibility: Visibility,
        kernels: Sequence[Kernel],
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        ctx.visibility, ctx.scale, ctx.softcap, ctx.calls = visibility, scale, softcap, []
        output = _zeros_like(query)
        lse = output.new_full(query.shape[:3], -torch.inf)
        if sinks is not None:
            lse.copy_(sinks[:, None])
        for whole in visibility.tiles:
            operands = _operands(ctx, whole, query, key, value)
            kernel = next((kernel for kernel in kernels if kernel.accepts(operands)), EAGER)
            for tile in whole.pieces() if kernel is EAGER else [whole]:
                own = operands if tile == whole else _operands(ctx, tile, query, key, value)
                part, part_lse, state = kernel.forward(own)
                ctx.calls.append((tile, kernel, state))
                so_far = lse[:, :, tile.queries]
                output[:, :, tile.queries].lerp_(part.float(), (part_lse - so_far).sigmoid_()[..., None])
                so_far.copy_(torch.logaddexp(so_far, part_lse))
        output = output.transpose(1, 2).to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        output, gradient = output.transpose(1, 2), gradient.contiguous().transpose(1, 2)
        totals = [_zeros_like(tensor) for tensor in (query, key, value)]
        for tile, kernel, state in ctx.calls:
            rows = (tensor[:, :, tile.queries] for tensor in (output, lse, gradient))
            parts = kernel.backward(_operands(ctx, tile, query, key, value), *rows, state)
            for total, run, part in zip(totals, (tile.queries, tile.keys, tile.keys), parts, strict=True):
                total[:, :, run].add_(part)
        of_sinks = None
        if sinks is not None and ctx.needs_input_grad[3]:
            shares = (sinks[:, None] - lse).exp()
            of_sinks = -(shares * (gradient.float() * output).sum(-1)).sum((0, 2)).to(sinks.dtype)
        return *(total.to(query.dtype) for total in totals), of_sinks, None, None, None, None


def _operands(ctx: Any, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> Operands:
    tensors = query[:, :, tile.queries], key[:, :, tile.keys], value[:, :, tile.keys]
    return Operands(*tensors, ctx.visibility.mask(tile), tile.kind == "causal", ctx.scale, ctx.softcap)


def _zeros_like(tensor: Tensor) -> Tensor:
    """Returns zeros in fp32. In memory each token's heads lie together, as the model and the kernels have them."""
    _, heads, tokens, size = tensor.shape
    return tensor.new_zeros((1, tokens, heads, size), dtype=torch.float32).transpose(1, 2)
