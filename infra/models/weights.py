"""Handing weights from the trainer to samplers, as safetensors in a folder that they share."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from infra.models.publication import ADAPTER_CONFIG

FILE_NAME = "model.safetensors"
_ADAPTER_FILE = "adapter_model.safetensors"


def save_weights(model: torch.nn.Module, folder: Path, dtype: torch.dtype) -> None:
    """`named_parameters` lists a tied matrix once, which is what safetensors needs."""
    folder.mkdir()
    tensors = {name: parameter.detach().to(dtype).cpu().contiguous() for name, parameter in model.named_parameters()}
    save_file(tensors, folder / FILE_NAME, metadata={"format": "pt"})


def save_for_vllm(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Under the names of the model's checkpoints, which may differ from those of its parameters.

    A tied output matrix is written too: some releases of vLLM untie it while they reload.
    """
    tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=tensors)


def save_adapter(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """In peft's form, which vLLM reads too."""
    model.peft_config["default"].save_pretrained(folder)
    trained = ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    tensors = {_in_adapter(name): parameter.detach().to(dtype).cpu().contiguous() for name, parameter in trained}
    save_file(tensors, folder / _ADAPTER_FILE, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(model: torch.nn.Module, folder: Path) -> None:
    """Raises FileNotFoundError before it changes anything. Once open, the file may be deleted without harm."""
    with safe_open(folder / FILE_NAME, framework="pt") as file:
        for name, parameter in model.named_parameters():
            parameter.copy_(file.get_tensor(name))


@torch.no_grad()
def load_published(model: Any, folder: Path) -> None:
    """All weights or an adapter. Raises FileNotFoundError like `load_weights`."""
    if not (folder / ADAPTER_CONFIG).exists():
        return load_weights(model, folder)
    from peft import LoraConfig, inject_adapter_in_model

    with safe_open(folder / _ADAPTER_FILE, framework="pt") as file:
        if not hasattr(model, "peft_config"):
            inject_adapter_in_model(
                LoraConfig.from_peft_type(**LoraConfig.from_json_file(str(folder / ADAPTER_CONFIG))), model
            )
            model.eval()
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(file.get_tensor(_in_adapter(name)))
    return None


def _in_adapter(name: str) -> str:
    return "base_model.model." + name.replace(".default", "")
