"""The trainer's model, and all that is done with it. Every method blocks."""

import logging
import secrets
from pathlib import Path

import torch
from transformers import AutoTokenizer

from infra.models.chat import from_pretrained
from infra.models.loading import CPU, best_device, load_model, move_model
from infra.models.weights import save_weights
from infra.output import OutputFolder, atomically, remove
from infra.settings.config import Config
from infra.settings.schema import TrainerSettings
from trainer.batch import Batch
from trainer.checkpoints import load_checkpoint, save_checkpoint, save_final
from trainer.learner import Learner, Update

log = logging.getLogger(__name__)


class ModelState:
    def __init__(self, config: Config, checkpoint: Path | None) -> None:
        self._name, self._output, device = config.model.name, OutputFolder(config.output), best_device()
        self._learner = Learner(
            load_model(self._name, device, torch.float32), config.rollout, config.trainer.micro_batch_tokens
        )
        if checkpoint:
            load_checkpoint(self._learner, checkpoint)
        self._token: str | None = None
        log.info("training %s on %s", self._name, device)

    def update(self, batch: Batch, settings: TrainerSettings) -> Update:
        update = self._learner.update(batch, settings)
        if update.changed:
            self._token = None
        return update

    def move(self, on_device: bool) -> None:
        """Put the weights and the optimizer's state on the device, or take them off it."""
        device = best_device() if on_device else CPU
        for moments in self._learner.optimizer.state.values():
            moments.update({name: tensor.to(device) for name, tensor in moments.items()})
        move_model(self._learner.model, device)

    def write_weights(self, version: int) -> str:
        """Write the weights for samplers, unless they are there already, and return their token."""
        if self._token is None:
            self._token = f"{version:06d}-{secrets.token_hex(4)}"
            # They need not survive a crash of the machine, since a trainer publishes anew when it starts.
            with atomically(self._output.weights / self._token, durable=False) as folder:
                save_weights(self._learner.model, folder, self._learner.policy.dtype)
        return self._token

    def remove_old_weights(self) -> None:
        """Keep the newest two. A sampler that comes too late for its weights takes the newest instead."""
        for folder in sorted(self._output.weights.iterdir(), key=lambda path: path.stat().st_mtime_ns)[:-2]:
            if folder.name != self._token:
                remove(folder)

    def save_checkpoint(self, step: int) -> None:
        save_checkpoint(self._learner, self._output, step)

    def save_final(self) -> None:
        save_final(self._learner.model, from_pretrained(AutoTokenizer, self._name), self._output)
