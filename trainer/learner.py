"""One GRPO update."""

from typing import Any, NamedTuple

import numpy as np
import torch

from infra.settings.schema import RolloutSettings, TrainerSettings
from trainer.batch import Batch
from trainer.losses import clipped
from trainer.policy import Policy


class Update(NamedTuple):
    changed: bool
    metrics: dict[str, float | None]


class Learner:
    def __init__(self, model: Any, rollout: RolloutSettings, micro_batch_tokens: int) -> None:
        """The model's weights and the optimizer's state are fp32, also where the forward pass is bf16."""
        self.model, self.policy = model, Policy(model, rollout, micro_batch_tokens)
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def update(self, batch: Batch, settings: TrainerSettings) -> Update:
        """A batch without signal changes nothing, and nor does a gradient that is not finite."""
        if not batch.groups:
            return Update(False, {"loss": 0.0, "grad_norm": 0.0})
        metrics = self.backward(batch, settings.clip)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings.max_grad_norm)
        finite = bool(norm.isfinite())
        if finite:
            self.optimizer.param_groups[0].update(lr=settings.learning_rate, weight_decay=settings.weight_decay)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return Update(True, {**metrics, "grad_norm": norm.item()}) if finite else Update(False, {"grad_norm": None})

    def backward(self, batch: Batch, clip: float) -> dict[str, float]:
        """Add the gradient of the batch's loss to the parameters', one pack at a time."""
        device = self.model.device
        advantage_of = {id(sequence): advantage for group in batch.groups for sequence, advantage in group}
        loss_sum, gap_sum, count = torch.zeros((), device=device), torch.zeros((), device=device), 0
        for pack in self.policy.packs([[sequence for sequence, _ in group] for group in batch.groups]):
            sampled = torch.tensor(np.concatenate([s.log_probs for s in pack.sequences]), device=device)
            weights = np.concatenate([np.full_like(s.log_probs, advantage_of[id(s)]) for s in pack.sequences])
            log_probs = self.policy.log_probs(pack)
            losses = clipped(log_probs, sampled, torch.tensor(weights, device=device), clip)
            loss = losses.sum() / batch.tokens
            loss.backward()
            loss_sum += loss.detach()
            gap_sum += (log_probs.detach() - sampled).abs().sum()
            count += len(sampled)
        return {"loss": loss_sum.item(), "log_prob_gap": gap_sum.item() / count}
