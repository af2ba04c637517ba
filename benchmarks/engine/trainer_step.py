"""The trainer's forward and backward pass, beside plain transformers on the same batch."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.support.report import REPEATS, row
from benchmarks.support.workload import MODEL
from infra.messages.tokens import Tokens
from infra.models.loading import CPU, best_device, compute_dtype, load_model
from infra.settings.attention import AttentionName
from infra.settings.schema import RolloutSettings, TrainerSettings
from trainer.algorithms.loading import Loss
from trainer.batches.samples import TrainingGroup, TrainingSample
from trainer.engine.forward.policy import Policy
from trainer.engine.learner import Learner
from trainer.engine.objective import Objective
from trainer.engine.parallel.ranks import Ranks

SHAPES = [(4, 50, 6), (1, 256, 128)]  # groups of 8, prompt tokens, response tokens
SETTINGS = TrainerSettings(steps=1)

Samples = list[TrainingGroup]


def make_batch(groups: int, prompt_tokens: int, response_tokens: int) -> Samples:
    """Every group has signal, and nothing but a group's prompt is shared: the worst case for our path."""
    chance = random.Random(0)

    def ids(count: int) -> list[int]:
        return [chance.randrange(100, 40_000) for _ in range(count)]

    def sample(prompt: list[int], advantage: float) -> TrainingSample:
        tokens = Tokens.single_turn(prompt, ids(response_tokens), [-12.0] * response_tokens)
        return TrainingSample.from_tokens(tokens, advantage)

    return [[sample(prompt, (-1.0) ** n) for n in range(8)] for prompt in (ids(prompt_tokens) for _ in range(groups))]


def our_backward(learner: Learner, batch: Samples) -> None:
    """The forward and backward pass, and the optimizer's step."""
    learner.update(batch, Objective(SETTINGS, Loss(SETTINGS), 128), learning_rate=0.0)


def plain_backward(model: Any, batch: Samples, optimizer: torch.optim.Optimizer | None = None) -> None:
    """One row for each sample, in micro-batches of our size within a group, with logits at the response's positions."""
    dtype = compute_dtype(best_device())
    for group in batch:
        rows = pad_sequence([torch.tensor(s.ids, dtype=torch.long) for s in group], batch_first=True)
        length = group[0].sampled_length
        for ids in rows.to(model.device).split(max(1, SETTINGS.micro_batch_tokens // rows.shape[1])):
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                logits = model(ids[:, :-1], logits_to_keep=length, use_cache=False).logits
            torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids[:, -length:].flatten()).backward()
    if optimizer:
        torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
        optimizer.step()
    model.zero_grad()


def learner_for(model: Any, attention: AttentionName = "auto") -> Learner:
    """The model must be on the CPU and in fp32, as the trainer loads it."""
    policy = Policy(model, RolloutSettings(), SETTINGS.micro_batch_tokens, attention)
    policy.recompute_activations(all_of_them=False)
    return Learner(policy.to(best_device()), Ranks())


def seconds(step: Callable[[Samples], None], batch: Samples) -> float:
    began = time.perf_counter()
    step(batch)
    torch.zeros(1, device=best_device()).item()  # waits for the device
    return time.perf_counter() - began


def main() -> None:
    learner, model = learner_for(load_model(MODEL, CPU, torch.float32)), load_model(MODEL, best_device(), torch.float32)
    steps = (partial(our_backward, learner), partial(plain_backward, model))
    for step in steps:
        step(make_batch(1, 8, 2))
    for shape in SHAPES:
        batch = make_batch(*shape)
        pairs = [[seconds(step, batch) for step in steps] for _ in range(REPEATS)]
        ours, plain = zip(*pairs, strict=True)
        row("The trainer's pass on {} x 8 samples of {} + {} tokens, s".format(*shape), ours, "transformers", plain)
