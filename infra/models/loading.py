"""Loading a causal language model onto the best device there is."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from infra.errors import InputError
from infra.models.adapters import attach_adapter, merge_adapter
from infra.models.forward.attention import softcap_of
from infra.models.partial import Shard, partial_weights
from infra.models.parts import text_decoder
from infra.models.pretrained import Pretrained, find_model_file, from_pretrained
from infra.models.stored import StoredTensor, stored_tensors
from infra.models.support import DEQUANTIZERS, has_towers
from infra.settings.attention import FLASH_MODULES, AttentionName

CPU = torch.device("cpu")


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 on CUDA, and fp32 elsewhere. On a CPU without bf16 instructions, bf16 is many times slower."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def load_model(name: str, device: torch.device, dtype: torch.dtype, key: str = "model.name") -> Any:
    """Load a model. If `name` is an adapter, the result is its base model with the adapter merged in."""
    pretrained = Pretrained(name, key)
    model = load_base(pretrained, dtype)
    if pretrained.adapter:
        attach_adapter(model, name, key)
        merge_adapter(model)
    return model.to(device)


def load_base(pretrained: Pretrained, dtype: torch.dtype) -> Any:
    """Load a model onto the CPU, without any adapter. Its towers are kept, so its tensors keep their stored names.

    Dropout stays off in training too, or the trainer would not see the policy that was sampled.
    """
    model = _load_dequantized(_auto_class(pretrained), pretrained, dtype)
    if pretrained.quantization and dtype == torch.float32:
        model.float()  # MXFP4 is unpacked to bf16, whatever was asked for
    return model


def load_partial_base(pretrained: Pretrained, dtype: torch.dtype, shard: Shard) -> Any:
    """Load a model as `load_base` does in fp32, but with partial weights of this type. They are read one at a time."""
    tensors = stored_tensors(pretrained.base)
    loader = _FromTensors(pretrained, tensors) if tensors else _auto_class(pretrained)
    with partial_weights(shard, dtype):
        return _load_dequantized(loader, pretrained, torch.float32)


class _FromTensors:
    """A loader like those of transformers, for tensors that the caller has found."""

    def __init__(self, pretrained: Pretrained, tensors: dict[str, StoredTensor]) -> None:
        empty = without_weights(pretrained)
        self._class, self._config, self._tensors = type(empty), empty.config, tensors

    def from_pretrained(self, name: str, **options: Any) -> Any:
        model, loading = self._class.from_pretrained(None, config=self._config, state_dict=self._tensors, **options)
        model.name_or_path = model.config.name_or_path = name
        if find_model_file(name, "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        return model, loading


def _load_dequantized(loader: Any, pretrained: Pretrained, dtype: torch.dtype) -> Any:
    options = {}
    if dequantizer := DEQUANTIZERS.get(pretrained.quantization or ""):
        options["quantization_config"] = getattr(transformers, dequantizer)(dequantize=True)
    model = load_complete_model(loader, pretrained.base, pretrained.base_key, dtype, "language model", **options)
    if dequantizer:  # Older versions of transformers would try to undo the dequantization when they save the model.
        vars(model).pop("_weight_conversions", None)
    return model


def without_weights(pretrained: Pretrained) -> Any:
    """Return the modules that `load_base` would give, on the meta device, where they take no memory."""
    with torch.device("meta"):
        return _auto_class(pretrained).from_config(copy.deepcopy(pretrained.config))


def _auto_class(pretrained: Pretrained) -> Any:
    return AutoModelForImageTextToText if has_towers(pretrained.config) else AutoModelForCausalLM


def load_complete_model(loader: Any, name: str, key: str, dtype: torch.dtype | str, kind: str, **options: Any) -> Any:
    """Load a model in evaluation mode, and raise InputError if its files lack any weights.

    transformers would fill in the missing weights with random numbers. `kind` is what the error calls the model.
    """
    model, loading = from_pretrained(loader, name, key, dtype=dtype, output_loading_info=True, **options)
    if loading["missing_keys"]:
        raise InputError(f"{key}: {name} is no {kind}: it has no weights for {min(loading['missing_keys'])}")
    if softcap_of(model.config):
        # Earlier releases of transformers choose SDPA for Gemma 2, which silently leaves out the soft cap.
        model.set_attn_implementation("eager")
    return model.eval()


def use_attention(model: Any, name: AttentionName) -> None:
    """Make transformers compute the model's attention with this kernel, or raise InputError.

    transformers gives attention sinks to none of the fused kernels that can be named, so such a model stays eager.
    """
    if name == "auto" or any(hasattr(module, "sinks") for module in model.modules()):
        return
    if name in FLASH_MODULES and best_device().type != "cuda":
        raise InputError(f"model.attention: {name} needs a CUDA GPU, and this process has none. Set it to auto")
    try:
        text_decoder(model).set_attn_implementation(name)
    except (ImportError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"model.attention: {model.name_or_path} cannot use {name}: {cause}") from error
    if model.config.get_text_config()._attn_implementation != name:
        raise InputError(f"model.attention: {model.name_or_path} cannot use {name}. Set it to auto")


def cache_argument(model: Any) -> str:
    """Return the name under which the model takes and returns its cache. It depends on the release of transformers."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def move_model(model: Any, device: torch.device) -> None:
    """Move a model. When it leaves a GPU, its memory goes back to the driver, so that another process can have it."""
    model.to(device)
    if device.type == "cpu" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
