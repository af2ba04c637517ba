"""The kernels that `model.attention` chooses from. Each computes one tile, forward and backward.

The forward pass gives the tile's output, and for each query the log of its softmax's denominator (the *log-sum-exp*),
with which tiles are joined. The backward pass gets the joined values, and so gives the tile's share of the gradient.
The public functions of torch and FlashAttention hide the log-sum-exp, so these classes call the operators below them.
Tensors have the shape [1, heads, tokens, head size], and there may be fewer heads of keys than of queries.
"""

import importlib
import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention

from infra.settings.attention import FLASH_MODULES, AttentionName

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]

_HIDDEN = -(2.0**16)
"""What a mask adds to a score. It is finite, so that a query that sees no key of a tile gets no NaN."""


class Operands(NamedTuple):
    """The inputs of one tile."""

    query: Tensor
    key: Tensor
    value: Tensor
    visible: Tensor | None
    """For a masked tile, whether each query sees each key."""
    is_causal: bool
    scale: float
    softcap: float | None


class Kernel(Protocol):
    """A way to compute attention."""

    def accepts(self, tile: Operands) -> bool:
        """Returns whether the kernel can compute a tile of this kind."""

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        """Returns the output, the log-sum-exp, and any state that `backward` needs."""

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        """Returns the gradients of the queries, the keys and the values, given the gradient of the output."""


class Eager:
    """Plain matrix products. They can compute any tile, but hold all its scores in memory."""

    def accepts(self, tile: Operands) -> bool:
        return True

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        scores = self._masked(self._scores(tile), tile)
        lse = scores.logsumexp(-1)
        weights = scores.sub_(lse[..., None]).exp_().to(tile.value.dtype)
        return _by_query_head(_by_key_head(weights, tile) @ tile.value, tile), lse, None

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        scores, dtype = self._scores(tile), tile.value.dtype
        slope = tile.scale * (1 - (scores / tile.softcap).square_()) if tile.softcap else tile.scale
        weights = self._masked(scores, tile).sub_(lse[..., None]).exp_()
        mean = (gradient.float() * output).sum(-1, keepdim=True)
        gradient = _by_key_head(gradient, tile)
        of_weights = _by_query_head(gradient @ tile.value.mT, tile).float()
        of_products = _by_key_head(of_weights.sub_(mean).mul_(weights).mul_(slope).to(dtype), tile)
        return (
            _by_query_head(of_products @ tile.key, tile),
            of_products.mT @ _by_key_head(tile.query, tile),
            _by_key_head(weights.to(dtype), tile).mT @ gradient,
        )

    def _scores(self, tile: Operands) -> Tensor:
        scores = _by_query_head(_by_key_head(tile.query, tile) @ tile.key.mT, tile).float().mul_(tile.scale)
        return scores.div_(tile.softcap).tanh_().mul_(tile.softcap) if tile.softcap else scores

    def _masked(self, scores: Tensor, tile: Operands) -> Tensor:
        visible = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril() if tile.is_causal else tile.visible
        return scores if visible is None else scores.masked_fill_(~visible, _HIDDEN)


class CpuSdpa:
    """The fused kernel that `scaled_dot_product_attention` uses on a CPU."""

    def accepts(self, tile: Operands) -> bool:
        return not tile.query.is_cuda and not tile.softcap

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *tile[:3], 0.0, tile.is_causal, attn_mask=_bias(tile), scale=tile.scale
        )
        return output, lse, None

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        gradients: Gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *tile[:3], output, lse, 0.0, tile.is_causal, attn_mask=_bias(tile), scale=tile.scale
        )
        return gradients


class FlashSdpa:
    """torch's own copy of FlashAttention 2, for CUDA. It takes no mask."""

    def accepts(self, tile: Operands) -> bool:
        if not tile.query.is_cuda or tile.softcap or tile.visible is not None or tile.query.shape[-1] % 8:
            return False
        return can_use_flash_attention(SDPAParams(*tile[:3], None, 0.0, tile.is_causal, True))

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        output, lse, *state, _ = aten._scaled_dot_product_flash_attention(
            *tile[:3], 0.0, tile.is_causal, scale=tile.scale
        )
        return output, lse, state

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        *lengths, seed, offset = state
        gradients: Gradients = aten._scaled_dot_product_flash_attention_backward(
            gradient, *tile[:3], output, lse.contiguous(), *lengths, 0.0, tile.is_causal, seed, offset, scale=tile.scale
        )
        return gradients


class EfficientSdpa:
    """torch's memory-efficient kernel, for CUDA. It takes a mask, but needs a head of keys for each head of queries."""

    def accepts(self, tile: Operands) -> bool:
        if not tile.query.is_cuda or tile.softcap:
            return False
        return can_use_efficient_attention(SDPAParams(tile.query, tile.query, tile.query, None, 0.0, False, False))

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        output, lse, *random_state = aten._scaled_dot_product_efficient_attention(
            *self._inputs(tile), True, 0.0, tile.is_causal, scale=tile.scale
        )
        queries = tile.query.shape[2]  # The kernel pads its log-sum-exp, and wants it back with that padding.
        return output, lse[..., :queries], (lse.shape[-1] - queries, random_state)

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        padding, random_state = state
        lse = torch.nn.functional.pad(lse, (0, padding), value=math.inf).contiguous()
        wanted = [True, True, True, False]
        of_query, *repeated, _ = aten._scaled_dot_product_efficient_attention_backward(
            gradient, *self._inputs(tile), output, lse, *random_state, 0.0, wanted, tile.is_causal, scale=tile.scale
        )
        of_key, of_value = (each.unflatten(1, (tile.key.shape[1], -1)).sum(2) for each in repeated)
        return of_query, of_key, of_value

    def _inputs(self, tile: Operands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        heads, bias = tile.query.shape[1], _bias(tile)
        key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (tile.key, tile.value))
        return tile.query, key, value, None if bias is None else bias.expand(1, heads, -1, -1)


class Flash2:
    """FlashAttention 2, from the package flash-attn 2.7 or later. It takes a soft cap, but no mask."""

    def __init__(self) -> None:
        self._library = importlib.import_module(FLASH_MODULES["flash_attention_2"])

    def accepts(self, tile: Operands) -> bool:
        return _suits_flash_attention(tile)

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        output, lse, _, random_state = self._library._flash_attn_forward(
            *_tokens_first(*tile[:3]), **self._options(tile), return_softmax=False
        )
        return output.transpose(1, 2), lse, random_state

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        query, key, value = (each.new_empty(each.shape) for each in _tokens_first(*tile[:3]))
        inputs = *_tokens_first(gradient, *tile[:3], output), lse.contiguous()
        self._library._flash_attn_backward(
            *inputs, query, key, value, **self._options(tile), deterministic=False, rng_state=state
        )
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    def _options(self, tile: Operands) -> dict[str, Any]:
        unused = {"dropout_p": 0.0, "window_size_left": -1, "window_size_right": -1, "alibi_slopes": None}
        return {"softmax_scale": tile.scale, "causal": tile.is_causal, "softcap": tile.softcap or 0.0, **unused}


class Flash3:
    """FlashAttention 3, for Hopper GPUs. It takes a soft cap, but no mask."""

    def __init__(self) -> None:
        self._library = importlib.import_module(FLASH_MODULES["flash_attention_3"])

    def accepts(self, tile: Operands) -> bool:
        return _suits_flash_attention(tile)

    def forward(self, tile: Operands) -> tuple[Tensor, Tensor, Any]:
        output, lse, *_ = self._library._flash_attn_forward(
            *_tokens_first(*tile[:3]), softmax_scale=tile.scale, causal=tile.is_causal, softcap=tile.softcap or 0.0
        )
        return output.transpose(1, 2), lse, None

    def backward(self, tile: Operands, output: Tensor, lse: Tensor, gradient: Tensor, state: Any) -> Gradients:
        query, key, value = (each.new_empty(each.shape) for each in _tokens_first(*tile[:3]))
        inputs = *_tokens_first(gradient, *tile[:3], output), lse.contiguous()
        options = {"softmax_scale": tile.scale, "is_causal": tile.is_causal, "softcap": tile.softcap or 0.0}
        self._library._flash_attn_backward(*inputs, dq=query, dk=key, dv=value, **options)
        return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


EAGER = Eager()


def fused_kernels(name: AttentionName) -> list[Kernel]:
    """Returns the kernels of a setting, best first. `EAGER` computes the tiles that none of them accepts."""
    if name == "eager":
        return []
    packages: dict[str, type[Kernel]] = {"flash_attention_2": Flash2, "flash_attention_3": Flash3}
    sdpa: list[Kernel] = [CpuSdpa(), FlashSdpa(), EfficientSdpa()]
    return [packages[name](), *sdpa] if name in packages else sdpa


def _suits_flash_attention(tile: Operands) -> bool:
    query = tile.query
    return query.is_cuda and query.dtype == torch.bfloat16 and tile.visible is None and not query.shape[-1] % 8


def _bias(tile: Operands) -> Tensor | None:
    """Returns the mask as a term of the scores. Its rows start at multiples of 16, as CUDA's kernel needs."""
    if tile.visible is None:
        return None
    queries, keys = tile.visible.shape
    bias = tile.query.new_full((1, 1, queries, math.ceil(keys / 16) * 16), _HIDDEN)
    return bias[..., :keys].masked_fill_(tile.visible, 0)


def _by_key_head(tensor: Tensor, tile: Operands) -> Tensor:
    """Stacks the rows of the query heads that share a head of keys, so that the keys need not be repeated."""
    return tensor.reshape(1, tile.key.shape[1], -1, tensor.shape[-1])


def _by_query_head(tensor: Tensor, tile: Operands) -> Tensor:
    return tensor.view(*tile.query.shape[:3], -1)


def _tokens_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]
