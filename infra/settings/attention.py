"""The attention kernels that `model.attention` can name. The names are those of transformers."""

from typing import Literal

AttentionName = Literal["auto", "sdpa", "eager", "flash_attention_2", "flash_attention_3"]

FLASH_MODULES = {"flash_attention_2": "flash_attn.flash_attn_interface", "flash_attention_3": "flash_attn_interface"}
"""The kernels that come in a package of their own, each with the module that has its functions."""
