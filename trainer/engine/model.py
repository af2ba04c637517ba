"""The model that is being trained, as one rank holds it."""

import logging
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infra.errors import InputError
from infra.models.forward.attention import check_attention
from infra.models.loading import CPU, compute_dtype, move_model
from infra.models.partial import Shard
from infra.models.pretrained import Pretrained
from infra.models.support import check_model, check_training
from infra.settings.schema import TrainerSettings
from trainer.algorithms.loading import Loss
from trainer.algorithms.schedule import learning_rate
from trainer.batches.samples import TrainingGroup
from trainer.engine.checkpoint import CheckpointWriter, load_tensors
from trainer.engine.forward.attention.self_test import check_kernels
from trainer.engine.forward.pack import Pack
from trainer.engine.forward.policy import Policy
from trainer.engine.learner import Learner, UpdateResult
from trainer.engine.loading import ModelLoader
from trainer.engine.lora import temporary_values
from trainer.engine.objective import Objective
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.settings import EngineSettings
from trainer.engine.weights.writer import WeightsCopy, WeightWriter

log = logging.getLogger(__name__)


class TrainedModel:
    """One rank's policy, optimizer and reference model. Every method blocks, and all ranks must call it together."""

    def __init__(self, settings: EngineSettings, ranks: Ranks) -> None:
        """Loads the model and the checkpoint. Mistakes in the settings raise InputError before any weights load."""
        self._settings, self._ranks = settings, ranks
        trainer = settings.trainer
        self._sharded = ranks.count > 1 and trainer.parallel == "fsdp"
        self._loss = Loss(trainer, settings.search)
        self._original = Pretrained(settings.model)
        check_model(self._original, settings.rollout)
        check_training(self._original, settings.rollout, trainer.lora)
        check_attention(settings.attention, self._original, trainer.devices)
        check_kernels(settings.attention, self._original.config, ranks.device)
        self._tokenizer = self._original.tokenizer()
        self._loader = ModelLoader(
            Shard(ranks.rank, ranks.count) if self._sharded else None, compute_dtype(ranks.device)
        )

        self._policy = self._place_on_device(self._loader.trainable(self._original, settings), trained=True)
        self._references: dict[str, Policy] = {}
        self._reference_function(trainer)  # This loads the reference model now, so that a mistake shows at the start.
        self.learner = Learner(self._policy, ranks, sharded=self._sharded)
        self._starting_adapter = [p.detach().clone() for p in self.learner.trained.values()] if trainer.lora else []
        self._writer = WeightWriter(self._policy, self._original, self._tokenizer, settings, ranks)
        self._checkpoint_writer = CheckpointWriter(self.learner, ranks)
        if settings.checkpoint:
            load_tensors(self.learner, settings.checkpoint)
        log.info("training %s on %s, with %d ranks", settings.model, ranks.device, ranks.count)

    def update(
        self, step: int, groups: Sequence[TrainingGroup], trainer: TrainerSettings, max_new_tokens: int
    ) -> UpdateResult:
        """Trains on a step's samples. A step that is replayed from the journal brings the settings that it had."""
        if not self._loss.matches(trainer):
            self._loss = Loss(trainer, self._settings.search)
        objective = Objective(trainer, self._loss, max_new_tokens, self._reference_function(trainer))
        _seed_step(self._settings.seed, step, self._ranks.rank)
        result = self.learner.update(groups, objective, learning_rate(step, trainer))
        if result.changed:
            self._writer.weights_changed()
        if self._ranks.device.type == "cuda":
            result.metrics["memory/peak_gb"] = self._ranks.all_reduce_max(torch.cuda.max_memory_allocated() / 1e9)
        return result

    def move(self, on_device: bool) -> None:
        """Move the weights and the optimizer's state to the device, or from the device to the CPU."""
        device = self._ranks.device if on_device else CPU
        self.learner.drop_ddp_wrapper()
        for moments in self.learner.optimizer.state.values():
            moments.update({name: tensor.to(device) for name, tensor in moments.items()})
        self._starting_adapter = [tensor.to(device) for tensor in self._starting_adapter]
        for policy in (self._policy, *self._references.values()):
            move_model(policy, device)
        self._ranks.barrier()

    def copy_weights(self) -> WeightsCopy | None:
        """Returns a copy of the weights to publish, on rank 0, unless they are unchanged since the last copy."""
        return self._writer.copy_weights()

    def begin_checkpoint(self, folder: Path, *, copy: bool = True) -> Future[None]:
        """Begins to write the weights and the optimizer's state. The future is done when all ranks have written theirs.

        With `copy`, the model may be updated meanwhile.
        """
        return self._checkpoint_writer.begin(folder, copy=copy)

    def save_final(self, folder: Path) -> None:
        """Write the trained model and its tokenizer, as `from_pretrained` reads them."""
        self._writer.save_final(folder)
        if self._ranks.rank == 0:
            self._tokenizer.save_pretrained(folder)

    def _reference_function(self, trainer: TrainerSettings) -> Callable[[Pack], Tensor] | None:
        """Returns the function that gives the reference's log-probabilities, or None without a KL penalty."""
        if not trainer.kl:
            return None
        if trainer.lora and not trainer.reference:
            return self._log_probs_with_starting_adapter
        name = trainer.reference or self._settings.model
        if name not in self._references:
            self._references[name] = self._load_reference(name)
        return self._references[name].evaluate

    def _log_probs_with_starting_adapter(self, pack: Pack) -> Tensor:
        """Under LoRA, the untrained policy is the same model with the adapter's first values, so no copy is needed."""
        with temporary_values(list(self.learner.trained.values()), self._starting_adapter):
            return self._policy.evaluate(pack)

    def _load_reference(self, name: str) -> Policy:
        model = self._loader.frozen(Pretrained(name, "trainer.reference"))
        ours, theirs = self._policy.model.config.get_text_config(), model.config.get_text_config()
        if theirs.vocab_size < len(self._tokenizer) or theirs.model_type != ours.model_type:
            raise InputError(f"trainer.reference: {name} must have the architecture and the tokens of model.name")
        return self._place_on_device(model, trained=False)

    def _place_on_device(self, model: Any, *, trained: bool) -> Policy:
        """Shards the model if FSDP is on, and moves it to the device."""
        trainer, device = self._settings.trainer, self._ranks.device
        policy = Policy(model, self._settings.rollout, trainer.micro_batch_tokens, self._settings.attention)
        if trained:
            policy.recompute_activations(all_of_them=trainer.gradient_checkpointing)
        if self._sharded:
            self._ranks.shard(policy, policy.layers())
        return policy.to(device)


def _seed_step(seed: int, step: int, rank: int) -> None:
    """Seed all random generators, so that a replayed step draws the same numbers without any saved random state."""
    random.seed(f"{seed}/{step}/{rank}")
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))
