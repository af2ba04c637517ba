"""LoRA adapters, through peft: choosing their layers, and adding, loading and merging them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from infra.errors import InputError
from infra.models.parts import text_modules, text_only_name, text_parameters
from infra.models.support import EXPERTS, NOT_SERVED

ALL_LINEAR = "all-linear"
PEFT_PREFIX = "base_model.model."

# Mamba's fused kernels read the weights of these layers directly, and would miss their adapters.
_FUSED_IN_MAMBA = {"out_proj", "dt_proj", "x_proj"}


def adapter_targets(model: Any, wanted: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the full names of the modules, and of the fused experts' matrices, that `trainer.lora.modules` selects."""
    modules = text_modules(model)
    if set(wanted) <= {ALL_LINEAR}:
        return [name for name in modules if _is_default_target(model, name)], []
    layers, experts = [], []
    for suffix in wanted:
        if not (found := [name for name in modules if f".{name}".endswith(f".{suffix}")]):
            advice = f". The routed experts are named {EXPERTS!r}" if expert_matrices(model) else ""
            raise InputError(f"trainer.lora.modules: the model has no module {suffix!r}{advice}")
        if set(found) & _tied_modules(model):
            raise InputError(
                f"trainer.lora.modules: {suffix!r} shares its weights, so an adapter on it cannot be merged"
            )
        experts += [name for name in expert_matrices(model) if name.rpartition(".")[0] in found]
        layers += [name for name in found if not name.endswith(f".{EXPERTS}")]
    return layers, experts


def expert_matrices(model: Any) -> list[str]:
    """Return the names of the parameters that each hold one matrix of all the routed experts of a layer."""
    return [name for name, tensor in text_parameters(model).items() if f".{EXPERTS}." in name and tensor.dim() == 3]


def inject_adapter(model: Any, config: Any) -> None:
    """Add new adapter layers to the model in place. It stays a transformers model, with no peft wrapper around it."""
    from peft import inject_adapter_in_model

    targets = config.target_modules
    inject_adapter_in_model(config, model)
    if model.peft_config["default"].target_modules != targets and not isinstance(targets, str):
        # peft shortens full names to suffixes such as `down_proj`, which it would read back as the experts' too.
        model.peft_config["default"].target_modules = targets
    model.eval()


def attach_adapter(model: Any, name: str, key: str) -> None:
    """Add the saved adapter `name` to the model, as layers that can be trained. Errors name the config's `key`."""
    from peft import LoraConfig, set_peft_model_state_dict
    from peft.utils import load_peft_weights

    # The adapter may have been trained with or without the towers, which changes the names of the modules.
    own_names = {text_only_name(module): module for module in text_modules(model)}

    def own_name(path: str) -> str:
        module, mark, rest = path.partition(".lora_")
        return own_names.get(text_only_name(module), module) + mark + rest

    try:
        config = LoraConfig.from_pretrained(name)
        config.inference_mode = False  # peft would freeze the adapter otherwise.
        tensors = {own_name(k.removeprefix(PEFT_PREFIX)): v for k, v in load_peft_weights(name, device="cpu").items()}
        if tied := sorted(m for m in _tied_modules(model) if any(k.startswith(f"{m}.") for k in tensors)):
            raise ValueError(f"it changes {tied[0]}, whose weights are shared with another layer")
        if isinstance(config.target_modules, set):
            config.target_modules = set(map(own_name, config.target_modules))
        inject_adapter(model, config)
        loading: Any = set_peft_model_state_dict(model, tensors)
        if missing := [k for k in loading.missing_keys if ".lora_" in k and k in text_parameters(model)]:
            raise ValueError(f"it has no weights for {missing[0]}")
        if unexpected := loading.unexpected_keys:
            raise ValueError(f"the model has no place for its {unexpected[0]}")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{key}: cannot put the adapter {name} on {model.name_or_path}: {cause}") from error


@torch.no_grad()
def merge_adapter(model: Any, after_each: Callable[[nn.Module], None] = lambda layer: None) -> None:
    """Merge the adapter into the model's weights in place, and remove the adapter's layers.

    `after_each` is called with each layer whose weights have just changed.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    # Children come first: the adapters of the experts' two matrices wrap one another.
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, AuxiliaryTrainingWrapper):
            model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
        elif isinstance(module, BaseTunerLayer) and ".token_adapter" not in name:
            module.merge()
            model.set_submodule(name, module.get_base_layer())
            after_each(module.get_base_layer())
    del model.peft_config
    model.requires_grad_(True)


def _is_default_target(model: Any, name: str) -> bool:
    """Return whether a module gets an adapter by default: a linear layer whose adapter the samplers would apply."""
    module = model.get_submodule(name)
    parent, _, last = name.rpartition(".")
    if not isinstance(module, nn.Linear | Conv1D) or module is model.get_output_embeddings():
        return False
    block = model.get_submodule(parent)
    is_mamba = hasattr(block, "A_log") and hasattr(block, "D")
    return not NOT_SERVED & set(name.split(".")) and not (is_mamba and last in _FUSED_IN_MAMBA)


def _tied_modules(model: Any) -> set[str]:
    return {name.rpartition(".")[0] for pair in (model.all_tied_weights_keys or {}).items() for name in pair}
