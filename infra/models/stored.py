"""The tensors in a model's safetensors files, each of which is read only when it is needed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from infra.models.pretrained import find_model_file


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, which transformers takes in place of safetensors' own lazy slice.

    The pages of a mapped file count as the process's memory until it is unmapped. So each tensor maps the file anew.
    """

    path: Path
    name: str

    def __getitem__(self, index: Any) -> Any:
        with safe_open(self.path, framework="pt") as file:
            return file.get_tensor(self.name)[index]

    def get_dtype(self) -> str:
        with safe_open(self.path, framework="pt") as file:
            return str(file.get_slice(self.name).get_dtype())

    def get_shape(self) -> list[int]:
        with safe_open(self.path, framework="pt") as file:
            return list(file.get_slice(self.name).get_shape())


def stored_tensors(name: str) -> dict[str, StoredTensor]:
    """Return the tensors of a model's files. The result is empty for a model that is not stored as safetensors."""
    paths = [find_model_file(name, "model.safetensors")]
    if not paths[0] and (index := find_model_file(name, "model.safetensors.index.json")):
        paths = [find_model_file(name, file) for file in set(json.loads(index.read_bytes())["weight_map"].values())]
    return {key: tensor for path in filter(None, paths) for key, tensor in tensors_in(path).items()}


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, framework="pt") as file:
        return {key: StoredTensor(path, key) for key in file.keys()}  # noqa: SIM118
