"""Activation checkpointing: saving memory by computing activations again in the backward pass.

Dropout is off, so no random state needs to be restored. The checkpointing of transformers is not used, because it
works only in training mode, which turns dropout on.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from infra.models.forward.cpu_products import product_operators


def recompute_all(layers: Sequence[nn.Module]) -> None:
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def recompute_cheap_parts(layers: Sequence[nn.Module]) -> None:
    """Recompute the inner values of norms and gated MLPs: a quarter of a layer's activations, and no matrix product.

    An MLP with adapters is left alone, because keeping all its products would take more memory than it saves.
    """
    for module in (child for layer in layers for child in layer.children()):
        if type(module).__name__.endswith("RMSNorm"):
            _recompute(module)
        elif all(type(getattr(module, name, None)) is nn.Linear for name in ("gate_proj", "up_proj", "down_proj")):
            _recompute(module, context_fn=partial(create_selective_checkpoint_contexts, product_operators()))


def _recompute(module: nn.Module, **options: Any) -> None:
    module.forward = partial(checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False, **options)
