"""One rank's model, and all that is done with it. Every method blocks, and all ranks call the same ones in turn."""

import logging
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from infra.errors import InputError
from infra.models.chat import from_pretrained
from infra.models.loading import CPU, compute_dtype, load_model, move_model
from infra.models.weights import load_published
from infra.settings.schema import TrainerSettings
from trainer.adapter import add_adapter, merge_adapter, without_adapter
from trainer.algorithm import Loss
from trainer.batch import Batch
from trainer.checkpoints import load_tensors, save_tensors
from trainer.learner import Learner, Objective, Update
from trainer.packing import Pack
from trainer.policy import Policy
from trainer.publisher import Publisher
from trainer.ranks import Ranks
from trainer.schedule import learning_rate
from trainer.setup import Setup

log = logging.getLogger(__name__)


class ModelState:
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        self._setup, self._ranks, settings = setup, ranks, setup.trainer
        self._sharded = ranks.count > 1 and settings.parallel == "fsdp"
        self._references: dict[str, Policy] = {}
        Loss(settings, setup.search)  # a mistake in it is reported before the model loads
        self._tokenizer = from_pretrained(AutoTokenizer, setup.model)
        self._policy = self._load(setup.model, trained=True)
        if settings.kl:
            self._reference_of(settings)
        self.learner = Learner(self._policy, ranks, sharded=self._sharded)
        self._publisher = Publisher(self._policy, self._tokenizer, setup, ranks)
        if setup.checkpoint:
            load_tensors(self.learner, setup.checkpoint)
        log.info("training %s on %s, with %d ranks", setup.model, ranks.device, ranks.count)

    def update(self, step: int, batch: Batch, settings: TrainerSettings) -> Update:
        seed_step(self._setup.seed, step, self._ranks.rank)
        reference = self._reference_of(settings) if settings.kl else None

        def reference_log_probs(pack: Pack) -> Tensor:
            if reference is not None and reference is not self._policy:
                return reference.evaluate(pack)
            with without_adapter(self._policy.model):
                return self._policy.evaluate(pack)

        loss, longest = Loss(settings, self._setup.search), self._setup.rollout.max_new_tokens
        objective = Objective(settings, loss, longest, reference_log_probs if settings.kl else None)
        update = self.learner.update(batch, objective, learning_rate(step, settings))
        if update.changed:
            self._publisher.weights_changed()
        if self._ranks.device.type == "cuda":
            [update.metrics["memory/peak_gb"]] = self._ranks.reduce([torch.cuda.max_memory_allocated() / 1e9], "MAX")
        return update

    def move(self, on_device: bool) -> None:
        """Put the weights and the optimizer's state on the device, or take them off it."""
        device = self._ranks.device if on_device else CPU
        self.learner.release()
        for moments in self.learner.optimizer.state.values():
            moments.update({name: tensor.to(device) for name, tensor in moments.items()})
        for policy in (self._policy, *self._references.values()):
            move_model(policy, device)
        self._ranks.barrier()

    def publish(self, version: int) -> str:
        return self._publisher.publish(version)

    def save_checkpoint(self, folder: Path) -> None:
        save_tensors(self.learner, self._ranks, folder)

    def save_final(self, folder: Path) -> None:
        """An adapter is merged into the model, and is also kept by itself."""
        tensors = self._publisher.gather(torch.float32, as_checkpoint=True)
        if self._ranks.rank > 0:
            return
        if self._setup.trainer.lora:
            self._publisher.save(tensors, folder / "adapter", as_checkpoint=True)
            load_published(model := load_model(self._setup.model, CPU, torch.float32), folder / "adapter")
            merge_adapter(model)
            model.save_pretrained(folder)
        else:
            tied = self._policy.model.all_tied_weights_keys or {}
            self._publisher.save({n: t for n, t in tensors.items() if n not in tied}, folder, as_checkpoint=True)
        self._tokenizer.save_pretrained(folder)

    def _reference_of(self, settings: TrainerSettings) -> Policy:
        """Under an adapter, the untrained model is already there."""
        if settings.lora and not settings.reference:
            return self._policy
        if (name := settings.reference or self._setup.model) not in self._references:
            reference = self._references[name] = self._load(name, trained=False)
            mine, theirs = (policy.model.config.get_text_config() for policy in (self._policy, reference))
            if theirs.vocab_size < len(self._tokenizer) or theirs.model_type != mine.model_type:
                raise InputError(f"trainer.reference: {name} must have the architecture and the tokens of model.name")
        return self._references[name]

    def _load(self, name: str, *, trained: bool) -> Policy:
        """It goes through the CPU's memory, since only a shard may fit on the device. What is frozen needs no fp32."""
        setup, settings, device = self._setup, self._setup.trainer, self._ranks.device
        model: Any = load_model(name, CPU, torch.float32, key="model.name" if trained else "trainer.reference")
        if trained and settings.lora:
            add_adapter(model, settings.lora, setup.seed)
        elif not trained:
            model.requires_grad_(False)
        policy = Policy(model, setup.rollout, settings.micro_batch_tokens)
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(compute_dtype(device))
        if trained:
            policy.recompute_activations(all_of_them=settings.gradient_checkpointing)
        if self._sharded:
            self._ranks.shard(policy, policy.layers())
        return policy.to(device)


def seed_step(seed: int, step: int, rank: int) -> None:
    """The random state is a function of these, so a step that is repeated draws the same, with no state to restore."""
    random.seed(f"{seed}/{step}/{rank}")
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))
