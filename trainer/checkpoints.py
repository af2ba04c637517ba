"""Saving the learner, and the model that a run ends with."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from infra.errors import InputError
from infra.models.weights import load_weights, save_weights
from infra.output import OutputFolder, atomically, remove
from trainer.learner import Learner

FORMAT = 1


def save_checkpoint(learner: Learner, output: OutputFolder, step: int) -> None:
    """Once it is whole, it replaces the earlier one."""
    target = output.checkpoints / f"{step:06d}"
    with atomically(target) as folder:
        save_weights(learner.model, folder, torch.float32)
        state = learner.optimizer.state_dict()["state"]
        tensors = {f"{index}.{name}": tensor for index, moments in state.items() for name, tensor in moments.items()}
        save_file(tensors, folder / "optimizer.safetensors")
        (folder / "checkpoint.json").write_text(json.dumps({"format": FORMAT, "step": step}))
    for other in set(output.checkpoints.iterdir()) - {target}:
        remove(other)


def load_checkpoint(learner: Learner, folder: Path) -> None:
    if (found := json.loads((folder / "checkpoint.json").read_text())["format"]) != FORMAT:
        raise InputError(f"{folder} has format {found}, and this release reads {FORMAT}. Upgrade rewardstream")
    load_weights(learner.model, folder)
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in load_file(folder / "optimizer.safetensors").items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = tensor.clone()
    learner.optimizer.load_state_dict({**learner.optimizer.state_dict(), "state": state})


def save_final(model: Any, tokenizer: Any, output: OutputFolder) -> None:
    with atomically(output.final) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
