"""LoRA, through peft. The layers are put into the model in place, so it stays a transformers model."""

from typing import Any

import torch

from infra.errors import InputError
from infra.settings.schema import LoraSettings


def add_adapter(model: Any, settings: LoraSettings, seed: int) -> None:
    """Freezes the other weights. The adapter starts out the same for one seed, so the journal can be replayed."""
    from peft import LoraConfig, inject_adapter_in_model

    modules = settings.modules or "all-linear"
    torch.manual_seed(seed)
    try:
        inject_adapter_in_model(LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=modules), model)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"trainer.lora.modules: {error}") from error
    model.eval()


def merge_adapter(model: Any) -> None:
    """Leave a plain model with the adapter's effect in its weights."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config
