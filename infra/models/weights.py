"""Handing weights from the trainer to samplers, as safetensors in a folder that they share."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

FILE_NAME = "model.safetensors"


def save_weights(model: torch.nn.Module, folder: Path, dtype: torch.dtype) -> None:
    """`named_parameters` lists a tied matrix once, which is what safetensors needs."""
    folder.mkdir()
    tensors = {name: parameter.detach().to(dtype).cpu().contiguous() for name, parameter in model.named_parameters()}
    save_file(tensors, folder / FILE_NAME, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(model: torch.nn.Module, folder: Path) -> None:
    """Raises FileNotFoundError before it changes anything. Once open, the file may be deleted without harm."""
    with safe_open(folder / FILE_NAME, framework="pt") as file:
        for name, parameter in model.named_parameters():
            parameter.copy_(file.get_tensor(name))
