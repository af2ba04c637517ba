"""Saving and loading the tensors of a publication or a checkpoint, as safetensors files in a folder."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from infra.models.adapters import PEFT_PREFIX, inject_adapter
from infra.models.loading import compute_dtype
from infra.models.parts import text_only_name, text_parameters
from infra.models.pretrained import ADAPTER_CONFIG
from infra.settings.schema import RolloutSettings

FILE_NAME = "model.safetensors"
_ADAPTER_FILE = "adapter_model.safetensors"
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def published_dtype(rollout: RolloutSettings, device: torch.device) -> torch.dtype:
    """Return the type that `rollout.dtype` names. Its default is the type in which `device` computes."""
    return _DTYPES[rollout.dtype] if rollout.dtype else compute_dtype(device)


def save_weights(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Save a model's tensors. A tied matrix must be listed only once, as `named_parameters` lists it."""
    save_file(tensors, folder / FILE_NAME, metadata={"format": "pt"})


def save_adapter(tensors: dict[str, torch.Tensor], config: Any, folder: Path) -> None:
    """Save an adapter in peft's format, which vLLM reads too."""
    config.save_pretrained(folder)
    renamed = {_peft_name(name): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / _ADAPTER_FILE, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Copy the folder's weights into the model. If the files are missing, FileNotFoundError comes before any change.

    Once the files are open, they may be deleted without harm. They are memory-mapped, because safetensors' `pread`
    backend would hold the GIL while it reads, and on a slow disk the process would lose its leases.
    """
    with contextlib.ExitStack() as stack:
        # A checkpoint has a file for each rank.
        paths = sorted(folder.glob("model-*.safetensors")) or [folder / FILE_NAME]
        files = [stack.enter_context(safe_open(path, framework="pt")) for path in paths]
        _copy_into(files, text_parameters(model))


@torch.no_grad()
def load_published(model: Any, folder: Path) -> None:
    """Load a publication, which holds all weights or an adapter. Raises FileNotFoundError if its files are missing."""
    if not (folder / ADAPTER_CONFIG).exists():
        load_weights(model, folder)
        return
    with safe_open(folder / _ADAPTER_FILE, framework="pt") as file:
        if not hasattr(model, "peft_config"):
            inject_adapter(model, read_adapter_config(folder))
        _copy_into([file], {_peft_name(name): p for name, p in text_parameters(model).items() if ".lora_" in name})


def read_adapter_config(folder: Path) -> Any:
    """Read an adapter's config. Raises FileNotFoundError if it is missing, where peft would look for it on the Hub."""
    from peft import LoraConfig

    return LoraConfig.from_peft_type(**LoraConfig.from_json_file(str(folder / ADAPTER_CONFIG)))


def _copy_into(files: Sequence[Any], parameters: Mapping[str, torch.Tensor]) -> None:
    sources = {text_only_name(name): (file, name) for file in files for name in file.keys()}  # noqa: SIM118
    for name, parameter in parameters.items():
        file, stored_name = sources[text_only_name(name)]
        parameter.copy_(file.get_tensor(stored_name))


def _peft_name(name: str) -> str:
    return PEFT_PREFIX + name.replace(".default", "")
