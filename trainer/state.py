"""The trainer's model, and all that is done with it. Every method blocks."""

import logging
from pathlib import Path

import torch
from transformers import AutoTokenizer

from infra.models.chat import from_pretrained
from infra.models.loading import CPU, best_device, load_model, move_model
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.settings.schema import TrainerSettings
from trainer.adapter import add_adapter, merge_adapter
from trainer.batch import Batch
from trainer.checkpoints import load_checkpoint, save_checkpoint, save_final
from trainer.learner import Learner, Update
from trainer.publisher import Publisher

log = logging.getLogger(__name__)


class ModelState:
    def __init__(self, config: Config, checkpoint: Path | None) -> None:
        self._name, self._output, device = config.model.name, OutputFolder(config.output), best_device()
        model, tokenizer = load_model(self._name, device, torch.float32), from_pretrained(AutoTokenizer, self._name)
        if lora := config.trainer.lora:
            add_adapter(model, lora, config.seed)
        self._learner = Learner(model, config.rollout, config.trainer.micro_batch_tokens)
        self.publisher = Publisher(model, tokenizer, config)
        if checkpoint:
            load_checkpoint(self._learner, checkpoint)
        log.info("training %s on %s", self._name, device)

    def update(self, batch: Batch, settings: TrainerSettings) -> Update:
        update = self._learner.update(batch, settings)
        if update.changed:
            self.publisher.weights_changed()
        return update

    def move(self, on_device: bool) -> None:
        """Put the weights and the optimizer's state on the device, or take them off it."""
        device = best_device() if on_device else CPU
        for moments in self._learner.optimizer.state.values():
            moments.update({name: tensor.to(device) for name, tensor in moments.items()})
        move_model(self._learner.model, device)

    def save_checkpoint(self, step: int) -> None:
        save_checkpoint(self._learner, self._output, step)

    def save_final(self) -> None:
        if hasattr(self._learner.model, "peft_config"):
            merge_adapter(self._learner.model)
        save_final(self._learner.model, from_pretrained(AutoTokenizer, self._name), self._output)
