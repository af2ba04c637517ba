"""Computing the model's log-probabilities of the sampled tokens."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infra.models.forward.cpu_products import speed_up_linear_layers
from infra.models.forward.positions import fix_rope_factors
from infra.models.loading import best_device, compute_dtype, use_attention
from infra.settings.attention import AttentionName
from infra.settings.schema import RolloutSettings
from trainer.batches.samples import TrainingGroup
from trainer.engine.forward.attention.kernels import fused_kernels
from trainer.engine.forward.head import chunked_log_probs, logits_of
from trainer.engine.forward.pack import Pack
from trainer.engine.forward.packing import plain_packs, shared_packs
from trainer.engine.forward.passes import accept_trees, hidden_states, layers_of, own_logits
from trainer.engine.forward.paths import paths_of
from trainer.engine.forward.precision import prepare_autocast
from trainer.engine.forward.recompute import recompute_all, recompute_cheap_parts
from trainer.engine.forward.trial import abilities_of

log = logging.getLogger(__name__)


class Policy(nn.Module):
    """A language model that takes a pack, and returns the log-probabilities of its sampled tokens.

    Where the architecture allows it, a shared prefix is computed once, and logits are computed in chunks. This class is
    a module so that DDP and FSDP see the work of the output head as part of the forward pass.
    """

    def __init__(
        self, model: Any, rollout: RolloutSettings, micro_batch_tokens: int, attention: AttentionName = "auto"
    ) -> None:
        super().__init__()
        self.model, self._rollout, self._budget = model, rollout, micro_batch_tokens
        fix_rope_factors(model, rollout)
        speed_up_linear_layers(model)
        prepare_autocast(model, best_device())
        self._abilities, self._kernels = abilities_of(model), fused_kernels(attention)
        self._has_plain_head = self._abilities.has_plain_head
        self.shares_prompts = self._abilities.takes_trees
        if self.shares_prompts:
            accept_trees(model)
        else:
            use_attention(model, attention)
            log.warning("this architecture cannot share a prompt between responses, so each is computed by itself")
        if not self._has_plain_head:
            log.warning("this architecture has an output head of its own kind, so a micro-batch's logits are all kept")

    def layers(self) -> list[nn.Module]:
        return layers_of(self.model)

    def recompute_activations(self, all_of_them: bool) -> None:
        (recompute_all if all_of_them else recompute_cheap_parts)(self.layers())

    def packs(self, groups: Sequence[TrainingGroup]) -> Iterator[Pack]:
        """Arranges the groups into micro-batches. If a sample cannot be packed, each of its paths gets a pack."""
        shared = []
        for group in groups:
            if self._can_pack(group):
                shared.append(group)
            else:
                yield from (pack for sample in group for pack in plain_packs(sample))
        yield from shared_packs(shared, self._budget)

    def forward(self, pack: Pack, sampling: RolloutSettings | None = None) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of each sampled token, in the order of `pack.samples`, and the entropy there.

        Both refer to the distribution that the sampler draws from, unless other `sampling` settings are given.
        """
        rollout, device = sampling or self._rollout, self.model.device
        indexes, rows = np.unique(np.concatenate([part.predictors for part in pack.samples]), return_inverse=True)
        histories: list[Any] = pack.histories(indexes) if rollout.repetition_penalty != 1 else []
        tokens = np.concatenate([part.ids for part in pack.samples])
        head = partial(logits_of, self.model) if self._has_plain_head else nn.Identity()
        dtype = compute_dtype(device)
        with torch.autocast("cuda" if device.type == "cuda" else "cpu", dtype, enabled=dtype != torch.float32):
            states = (hidden_states if self._has_plain_head else own_logits)(self.model, pack, self._kernels, indexes)
            return chunked_log_probs(head, states, self._abilities.vocabulary, rows, tokens, histories, rollout)

    @torch.no_grad()
    def evaluate(self, pack: Pack, sampling: RolloutSettings | None = None) -> Tensor:
        """Returns the log-probabilities without a gradient."""
        log_probs: Tensor = self(pack, sampling)[0]
        # Without a backward pass, FSDP would leave the weights outside the layers gathered.
        for module in self.modules():
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()
        return log_probs

    def _can_pack(self, group: TrainingGroup) -> bool:
        if self._abilities.takes_trees_beyond_window or not self.shares_prompts:
            return self.shares_prompts
        # A sliding window only has to span each path, which may be far shorter than its tree.
        longest = max(len(path.ids) for sample in group for path in paths_of(sample))
        return bool(longest <= self.model.config.get_text_config().sliding_window)
