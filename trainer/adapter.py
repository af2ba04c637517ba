"""LoRA, through peft. The layers are put into the model in place, so it stays a transformers model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from infra.errors import InputError
from infra.settings.schema import LoraSettings

_ALL = "all-linear"


def adapter_config(settings: LoraSettings) -> Any:
    from peft import LoraConfig

    options: dict[str, Any] = {"r": settings.rank, "lora_alpha": settings.alpha, "task_type": "CAUSAL_LM"}
    return LoraConfig(**options, target_modules=_ALL if settings.modules in ([], [_ALL]) else settings.modules)


def add_adapter(model: Any, settings: LoraSettings, seed: int) -> None:
    """Freezes the other weights. The adapter starts out the same for one seed, so the journal can be replayed."""
    from peft import inject_adapter_in_model

    tied = {name.rpartition(".")[0] for pair in (model.all_tied_weights_keys or {}).items() for name in pair}
    for wanted in settings.modules if settings.modules != [_ALL] else ():
        if not (found := {name for name, _ in model.named_modules() if f".{name}".endswith(f".{wanted}")}):
            raise InputError(f"trainer.lora.modules: the model has no module {wanted!r}")
        if found & tied:
            raise InputError(
                f"trainer.lora.modules: {wanted!r} shares its weights, so an adapter on it cannot be merged"
            )
    torch.manual_seed(seed)
    try:
        inject_adapter_in_model(adapter_config(settings), model)
    except ValueError as error:
        raise InputError(f"trainer.lora.modules: {error}") from error
    model.peft_config["default"].base_model_name_or_path = model.name_or_path
    model.eval()


@contextlib.contextmanager
def without_adapter(model: Any) -> Iterator[None]:
    """peft's own switch also freezes the adapter, which FSDP would remember."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merge_adapter(model: Any) -> None:
    """Leave a plain model with the adapter's effect in its weights."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config
