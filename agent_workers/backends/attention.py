"""Attention for decoding on a CPU, where several heads of queries share a head of keys.

torch's kernel reads the cache once for each head of queries. Given those heads as the rows of one, it reads it once.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "rewardstream_decoding"


def group_query_heads(model: Any) -> None:
    """Use this attention in place of SDPA, if the model is a plain text model that has SDPA."""
    is_plain = model.config.get_text_config() is model.config and model.is_backend_compatible()
    if is_plain and model.config._attn_implementation == "sdpa" and not torch.cuda.is_available():
        model.set_attn_implementation(_NAME)


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    rows, heads, tokens, size = query.shape
    if tokens > 1 or attention_mask is not None or heads == key.shape[1] or options.get("position_bias") is not None:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, size)
    output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
