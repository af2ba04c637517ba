"""A test of the chosen kernels on the trainer's own device, so that a kernel that is wrong there stops the start."""

from typing import Any

import torch
from torch import Tensor

from infra.errors import InputError
from infra.models.forward.attention import head_sizes, softcap_of
from infra.models.loading import compute_dtype
from infra.settings.attention import FLASH_MODULES, AttentionName
from trainer.batches.samples import TrainingSample
from trainer.engine.forward.attention.kernels import Kernel, fused_kernels
from trainer.engine.forward.attention.tiled import Visibility, tiled_attention
from trainer.engine.forward.packing import shared_packs

_GROUP = [TrainingSample.made_up([1] * 70, [token] * length) for token, length in enumerate((90, 67, 9, 5))]
"""Its pack has full, causal and masked tiles."""
_TOLERANCE = 0.05  # of a tensor's norm. Rounding to bf16 moves it by less than 0.01.


def check_kernels(name: AttentionName, config: Any, device: torch.device) -> None:
    """Raises InputError unless the kernels give the output and the gradients of eager attention in fp32."""
    if name in FLASH_MODULES and device.type != "cuda":
        raise InputError(f"model.attention: {name} needs a CUDA GPU, and the trainer has none. Set it to auto")
    advice = "Set model.attention to " + ("eager" if name in ("auto", "sdpa") else "auto")
    for size in head_sizes(config):
        expected = _results([], size, softcap_of(config), device, torch.float32)
        try:
            found = _results(fused_kernels(name), size, softcap_of(config), device, compute_dtype(device))
        except (ImportError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"model.attention: {name} does not run on {device}: {cause}. {advice}") from error
        if not all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)):
            raise InputError(f"model.attention: {name} gives wrong results on {device} for heads of {size}. {advice}")


@torch.enable_grad()
def _results(
    kernels: list[Kernel], size: int, softcap: float | None, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    [pack] = shared_packs([_GROUP], 1000)
    generator = torch.Generator().manual_seed(0)
    *inputs, gradient = (
        torch.randn(1, len(pack.ids), heads, size, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)
    )
    query, key, value = (tensor.requires_grad_().transpose(1, 2) for tensor in inputs)
    visibility = Visibility(pack, 0 * pack.positions, device)
    # A cap as high as a real model's would hardly change these scores.
    output = tiled_attention(query, key, value, visibility, kernels, softcap=1.0 if softcap else None)
    return [tensor.float() for tensor in (output.detach(), *torch.autograd.grad(output, inputs, gradient))]
