"""The trainer's step on rollouts of many turns, and on a rollout whose tokens form a branched tree."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.engine.trainer_step import Samples, learner_for, our_backward, plain_backward, seconds
from benchmarks.support.report import REPEATS, row
from benchmarks.support.workload import MODEL
from infra.messages.tokens import Tokens
from infra.models.loading import CPU, best_device, load_model
from trainer.batches.samples import TrainingSample

ROLLOUTS, TURNS = 2, 20
TRUNK_TOKENS, BRANCHES = 160, 6
MESSAGE_TOKENS = REPLY_TOKENS = 8

Step = Callable[[Samples], None]


def rollout(calls: list[tuple[int, int, int]], seed: int) -> TrainingSample:
    """Each call has the index of the id that it follows, its number of new ids, and its number of sampled ids."""
    mask: list[bool] = []
    branches = []
    for parent, given, sampled in calls:
        if parent != len(mask) - 1:
            branches.append((len(mask), parent))
        mask += [False] * given + [True] * sampled
    ids = np.array(random.Random(seed).choices(range(100, 40_000), k=len(mask)), "<i4")
    tokens = Tokens(ids, np.array(mask), np.full(sum(mask), -12, "<f4"), np.array(branches, "<i4").reshape(-1, 2))
    return TrainingSample.from_tokens(tokens, 1.0)


def calls_of(sample: TrainingSample) -> Samples:
    """Returns each call of the tree as a group of one sequence."""
    ends = np.flatnonzero(sample.mask & ~np.append(sample.mask[1:], False))
    paths = (sample.ids[sample.path_to(end)].tolist() for end in ends)
    return [[TrainingSample.made_up(ids[:-REPLY_TOKENS], ids[-REPLY_TOKENS:])] for ids in paths]


def compare(work: str, ours: tuple[Step, Samples], peer: str, theirs: tuple[Step, Samples]) -> None:
    mine, others = zip(*[(seconds(*ours), seconds(*theirs)) for _ in range(REPEATS)], strict=True)
    row(work, mine, peer, others)


def many_turns(step: Step) -> None:
    """Both sides have the same ids, and equally many of them are sampled."""
    turn = MESSAGE_TOKENS + REPLY_TOKENS
    turns = [(number * turn - 1, MESSAGE_TOKENS, REPLY_TOKENS) for number in range(TURNS)]
    at_once = [(-1, TURNS * MESSAGE_TOKENS, TURNS * REPLY_TOKENS)]
    ours, theirs = ([[rollout(calls, seed) for seed in range(ROLLOUTS)]] for calls in (turns, at_once))
    work = f"The trainer's pass on {ROLLOUTS} rollouts of {TURNS} turns and {TURNS * turn} tokens, s"
    compare(work, (step, ours), "one turn of the same length", (step, theirs))


def branched(step: Step, model: Any) -> None:
    """The branches leave the second half of the trunk at even distances."""
    forks = np.linspace(TRUNK_TOKENS // 2, TRUNK_TOKENS - 1, BRANCHES, dtype=int).tolist()
    tree = rollout([(-1, TRUNK_TOKENS, REPLY_TOKENS), *((fork, MESSAGE_TOKENS, REPLY_TOKENS) for fork in forks)], 0)
    work = f"The trainer's pass on a tree of {BRANCHES + 1} calls and {len(tree.ids)} tokens, s"
    compare(work, (step, [[tree]]), "transformers, call by call", (partial(plain_backward, model), calls_of(tree)))


def main() -> None:
    learner, model = learner_for(load_model(MODEL, CPU, torch.float32)), load_model(MODEL, best_device(), torch.float32)
    step, warm_up = partial(our_backward, learner), [[rollout([(-1, 8, 2)], 0)]]
    step(warm_up)
    plain_backward(model, warm_up)
    many_turns(step)
    branched(step, model)
