"""Faster linear layers in fp32 on AMD's processors with AVX-512.

torch gives fp32 products to Intel's MKL, which is slow on them. oneDNN is part of torch too, and is about 1.5 times as
fast there. On any other processor, and on a GPU, nothing changes.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_MATRIX = 2**16
"""The number of weights below which oneDNN's slower call outweighs its faster product."""
_FEW_ROWS = range(4, 65)
"""With so few rows, as in decoding, oneDNN's copying of its second operand would take longer than the product."""
_REORDERED, _MOST_REORDERED = "reordered_weight", 2**31


def speed_up_linear_layers(model: nn.Module) -> None:
    """Make the model's linear layers use oneDNN whenever they run in fp32 on such a processor."""
    for module in model.modules() if _is_amd_with_avx512() else ():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_MATRIX:
            module.forward = functools.partial(_forward, module)  # type: ignore[method-assign]


@contextlib.contextmanager
def reordered_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, the layers that use oneDNN decode with a copy of their weights in its own layout.

    The weights must not change meanwhile. The copies take at most `_MOST_REORDERED` bytes.
    """
    layers, left = [], _MOST_REORDERED
    for module in model.modules():
        weight: Any = module.weight if getattr(module.forward, "func", None) is _forward else None
        if weight is not None and weight.is_cpu and weight.dtype == torch.float32 and weight.nbytes <= left:
            vars(module)[_REORDERED] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 8)
            layers.append(module)
            left -= weight.nbytes
    try:
        yield
    finally:
        for module in layers:
            vars(module).pop(_REORDERED, None)


def product_operators() -> list[Any]:
    """Return the operators with which a linear layer may compute its product."""
    operators = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    return [*operators, torch.ops.mkldnn._linear_pointwise.default] if _is_amd_with_avx512() else operators


@functools.cache
def _is_amd_with_avx512() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    return (info := Path("/proc/cpuinfo")).exists() and "AuthenticAMD" in info.read_text()


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if (reordered := vars(layer).get(_REORDERED)) is not None and not torch.is_grad_enabled():
        decoded: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, reordered, layer.bias, "none", [], "")
        return decoded
    is_fp32 = inputs.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not inputs.is_cpu or not is_fp32 or inputs.numel() < _FEW_ROWS.start * layer.in_features:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    rows = inputs.reshape(-1, layer.in_features)
    outputs: Tensor = _Product.apply(rows, layer.weight) if torch.is_grad_enabled() else _product(rows, layer.weight)  # type: ignore[no-untyped-call]
    return (outputs if layer.bias is None else outputs + layer.bias).view(*inputs.shape[:-1], layer.out_features)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
    is_swapped = len(left) in _FEW_ROWS
    first, second = (right, left) if is_swapped else (left, right)
    if not second.T.is_contiguous():
        # oneDNN is hundreds of times slower if this operand has gaps in memory, as `hidden[:, -1]` does.
        second = second.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], "")
    return product.T.contiguous() if is_swapped else product


class _Product(torch.autograd.Function):
    """`_product` with its gradient, which oneDNN's operator lacks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # As in torch's own product, a frozen weight does not keep the layer's input alive.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        of_rows = None
        if ctx.needs_input_grad[0]:
            of_rows = gradient @ weight if len(gradient) in _FEW_ROWS else _product(gradient, weight.T)
        return of_rows, None if rows is None else _product(gradient.T, rows.T)
