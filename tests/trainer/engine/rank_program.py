"""Run as each of several ranks: takes two steps in each scenario, and saves what came of them."""

import sys
from pathlib import Path

import torch

from infra.settings.schema import RolloutSettings
from infra.weights.store import open_weight_store
from tests.support.learning import (
    LENGTHS,
    TEMPERATURE,
    batch_of,
    flat,
    make_groups,
    record_gradients,
    scored,
    settings_with,
)
from tests.trainer.trees import COUPLED, grow, text
from trainer.engine.model import TrainedModel
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.parallel.sharding import all_gather
from trainer.engine.settings import EngineSettings

# One rank gets the tree that is split over several packs, and the other rank gets the samples that are not.
TREES = [
    [
        scored(grow([(n - 1, text(9, n), text(20, n)) for n in range(calls)]).tokens, reward)
        for calls, reward in ((5, 1.0), (1, 0.0), (1, 0.2))
    ]
]
SCENARIOS = {
    "plain": (make_groups(LENGTHS["long"]), {}),
    "small micro-batches": (make_groups(LENGTHS["long"]), {"micro_batch_tokens": 100, "gradient_checkpointing": True}),
    "one rank has nothing": (make_groups([30, 90], [[0.0, 1.0]]), {"mask_truncated": True}),
    "kl and minibatches": (make_groups(LENGTHS["short"]), {"kl": 0.5, "minibatches": 2, "loss": "decoupled"}),
    "a long prompt": (make_groups([3, 200, 9, 4], prompt_length=600), {"gradient_checkpointing": True}),
    "adapter": (make_groups(LENGTHS["short"]), {"kl": 0.5, "lora": {"rank": 4}, "gradient_checkpointing": True}),
    "a split tree under gspo": (TREES, {"micro_batch_tokens": 60, "loss": "gspo", "kl": 0.5}),
    "a split tree with corrections": (TREES, {"micro_batch_tokens": 60, "loss": COUPLED}),
}


def fail_on_the_last_rank(state, folder):
    """Every rank must learn that one rank could not write its part of a checkpoint."""
    (folder / "unwritable/optimizer-1.safetensors/in the way").mkdir(parents=True, exist_ok=True)
    assert "rank 1 cannot write a checkpoint" in str(state.begin_checkpoint(folder / "unwritable").exception())


def run(name, parallel, model, folder, ranks, checkpoint=None):
    """A step, a checkpoint and a second step. From a checkpoint, only the second."""
    groups, changes = SCENARIOS[name]
    settings = settings_with(
        **{"parallel": parallel, "learning_rate": 1e-3, "max_grad_norm": 0.1, "steps": 2} | changes
    )
    rollout = RolloutSettings(temperature=TEMPERATURE, backend="vllm")
    state = TrainedModel(
        EngineSettings(model=str(model), output=folder, rollout=rollout, trainer=settings, checkpoint=checkpoint), ranks
    )
    gradients, batch = record_gradients(state.learner), batch_of(groups, **changes)
    if not checkpoint:
        state.update(1, batch, settings, 10)
        (folder / "checkpoint").mkdir(parents=True, exist_ok=True)
        saving = state.begin_checkpoint(folder / "checkpoint")
    weights = state.copy_weights()
    state.move(False)
    state.move(True)
    metrics = state.update(2, batch, settings, 10).metrics
    if not checkpoint:
        saving.result()
        if ranks.count > 1 and name == "plain":
            fail_on_the_last_rank(state, folder)
    if ranks.rank == 0:  # The copy is written only now, and must not have changed with the second step.
        with open_weight_store(folder).writing("000001") as publication:
            weights.write(publication)
    state.save_final(folder / "final")
    return {
        "gradients": gradients,
        "metrics": metrics,
        "weights": flat(map(all_gather, state.learner.trained.values())),
    }


if __name__ == "__main__":
    ranks, (model, folder) = Ranks(), map(Path, sys.argv[1:3])
    for name in sys.argv[3:] or SCENARIOS:
        for parallel in ("ddp", "fsdp"):
            own = folder / f"{parallel} {name}"
            result = run(name, parallel, model, own, ranks)
            result["resumed"] = run(name, parallel, model, own / "again", ranks, own / "checkpoint")["weights"]
            if ranks.rank == 0:
                torch.save(result, own / "result.pt")
