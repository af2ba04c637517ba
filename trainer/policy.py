"""The model's log-probabilities of sampled tokens, with as little computed as its architecture allows."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infra.messages.tokens import Tokens
from infra.models.distribution import adjusted_logits, log_probs_of
from infra.models.loading import attends_to_everything, compute_dtype
from infra.settings.schema import RolloutSettings
from trainer import attention
from trainer.packing import Pack, plain_pack, shared_packs

log = logging.getLogger(__name__)


class Policy:
    def __init__(self, model: Any, rollout: RolloutSettings, micro_batch_tokens: int) -> None:
        self.model, self._rollout, self._budget = model, rollout, micro_batch_tokens
        self.dtype = compute_dtype(model.device)
        self.shares_prompts = self._try_sharing()
        if not self.shares_prompts:
            log.warning("this architecture cannot share a prompt between responses, so each is computed by itself")

    def packs(self, groups: Sequence[Sequence[Tokens]]) -> Iterator[Pack]:
        shared = []
        for group in groups:
            if self.shares_prompts and attends_to_everything(self.model, max(len(s.ids) for s in group)):
                shared.append(group)
            else:
                yield from map(plain_pack, group)
        yield from shared_packs(shared, self._budget)

    def log_probs(self, pack: Pack) -> Tensor:
        """Of each sampled token of the pack's sequences in turn, in the distribution that the sampler draws from."""
        device = self.model.device
        places, first, rows = np.unique(np.concatenate(pack.predictors), return_index=True, return_inverse=True)
        with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self._logits(pack, places)
        histories: list[Any] = []
        if self._rollout.repetition_penalty != 1:
            every = [(s.ids, position) for s in pack.sequences for position in np.flatnonzero(s.mask)]
            histories = [every[index][0][: every[index][1]] for index in first]
        tokens = torch.tensor(np.concatenate([s.ids[s.mask] for s in pack.sequences]), dtype=torch.long, device=device)
        adjusted = adjusted_logits(logits, histories, self._rollout)
        return log_probs_of(adjusted, torch.tensor(rows, device=device), tokens, self._rollout)

    def _logits(self, pack: Pack, places: Any) -> Tensor:
        device = self.model.device
        output = self.model(
            input_ids=torch.tensor([pack.ids], device=device),
            position_ids=torch.tensor([pack.positions], device=device),
            logits_to_keep=torch.tensor(places, device=device),
            use_cache=False,
            **(attention.block_arguments(pack.blocks, device) if pack.blocks else {}),
        )
        logits: Tensor = output.logits[0]
        # A few architectures ignore `logits_to_keep`.
        return logits if len(logits) == len(places) else logits[places]

    @torch.no_grad()
    def _try_sharing(self) -> bool:
        """Switch to our attention if the model allows it, and see that a packed response gives what it gives alone."""
        if self.model.config._attn_implementation != "sdpa" or not attends_to_everything(self.model, 1):
            return False
        group = [Tokens.single_turn([11, 12], response, [0.0] * 3) for response in ([13, 14, 15], [16, 17, 18])]
        alone = plain_pack(group[1])
        expected = self._logits(alone, alone.predictors[0])
        self.model.set_attn_implementation(attention.NAME)
        [pack] = shared_packs([group], 100)
        try:
            return torch.allclose(self._logits(pack, pack.predictors[1]), expected, rtol=1e-3, atol=1e-3)
        except (RuntimeError, TypeError, ValueError):
            return False
