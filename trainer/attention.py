"""Attention within the blocks of a pack, as an attention function for transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from trainer.packing import Block

NAME = "rewardstream"


def block_arguments(blocks: Sequence[Block], device: torch.device) -> dict[str, Any]:
    """What to pass to the model for these blocks. A four-dimensional mask keeps transformers from building its own."""
    masks = [None if block.mask is None else torch.from_numpy(block.mask)[None, None].to(device) for block in blocks]
    unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    return {"attention_mask": unused, "blocks": blocks, "block_masks": masks}


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    blocks: Sequence[Block] = (),
    block_masks: Sequence[Tensor | None] = (),
    **options: Any,
) -> tuple[Tensor, None]:
    if not blocks:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    queries, keys, values = (tensor.split([block.size for block in blocks], dim=2) for tensor in (query, key, value))
    outputs = []
    for block, mask, q, k, v in zip(blocks, block_masks, queries, keys, values, strict=True):
        if block.behind is not None:
            k, v = torch.cat([keys[block.behind], k], dim=2), torch.cat([values[block.behind], v], dim=2)
            if mask is None:
                # The causal kernels need no mask, but as many queries as keys. The extra outputs are dropped.
                q = torch.nn.functional.pad(q, (0, 0, k.shape[2] - block.size, 0))
        outputs.append(sdpa_attention_forward(module, q, k, v, mask, **options)[0][:, -block.size :])
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
