"""Which attention kernels suit a model, judged from its config and the installed packages. This needs no torch."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from infra.errors import InputError
from infra.models.pretrained import Pretrained
from infra.settings.attention import FLASH_MODULES, AttentionName
from infra.settings.config import Config

_LARGEST_FLASH_HEAD = 256
_INSTALL = {
    "flash_attention_2": "Run `pip install 'flash-attn>=2.7' --no-build-isolation`",
    "flash_attention_3": "Build it from the folder hopper of FlashAttention's source",
}


def check_attention(name: AttentionName, model: Pretrained, devices: Sequence[int | str]) -> None:
    """Raise InputError unless the kernel is installed, and computes the model's attention on these devices."""
    if name == "sdpa" and softcap_of(model.config):
        raise InputError(
            f"model.attention: sdpa would leave out the soft cap on the attention scores of {model.name}. "
            "Set it to auto or eager, or on a GPU to flash_attention_2"
        )
    if name not in FLASH_MODULES:
        return
    if (size := max(head_sizes(model.config), default=0)) > _LARGEST_FLASH_HEAD:
        raise InputError(
            f"model.attention: {name} takes heads of up to {_LARGEST_FLASH_HEAD} values, "
            f"and {model.name} has heads of {size}. Set it to auto"
        )
    if "cpu" in devices:
        raise InputError(f"model.attention: {name} needs a CUDA GPU, and the config's `devices` name the CPU")
    if not find_spec(FLASH_MODULES[name].partition(".")[0]):
        raise InputError(f"model.attention: {name} is not installed. {_INSTALL[name]}, or set model.attention to auto")


def check_attention_of(config: Config) -> None:
    """Check `model.attention` for each role of the config that uses it: the trainer, and the transformers sampler."""
    devices = [] if config.rollout.traits.uses_servers else config.rollout.devices
    if config.model.attention != "auto":
        trainer = config.settings.trainer
        check_attention(
            config.model.attention, Pretrained(config.model.name), devices + (trainer.devices if trainer else [])
        )


def softcap_of(config: Any) -> float | None:
    """Return the bound that the model puts on its attention scores with tanh, as Gemma 2 does, or None."""
    return getattr(config.get_text_config(), "attn_logit_softcapping", None)


def head_sizes(config: Any) -> set[int]:
    """Return the sizes of the model's heads of queries. Gemma 4 has two, and a model without attention has none."""
    text, sizes = config.get_text_config(), set()
    for layer in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        if heads := getattr(layer, "num_attention_heads", None):
            stated = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
            sizes.add(stated or layer.hidden_size // heads)
    return sizes
