"""The output head: turning the last hidden states into log-probabilities, a chunk of positions at a time.

The logits of a long response would take more memory than the model. So the logits of each chunk are freed at once, and
are computed again in the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from infra.models.forward.distribution import adjusted_logits, log_probs_of, truncated
from infra.settings.schema import RolloutSettings

CHUNK_LOGITS = 2**25
_LOWEST_LOG_PROB = -80.0
"""In the entropy, a token that is left out counts with this log-probability, since zero times infinity is NaN."""


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    """Returns the logits, with the scaling and capping of some architectures. `Policy` checks that this is all."""
    config = model.config.get_text_config()
    logits: Tensor = model.get_output_embeddings()(hidden)
    if (scale := (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)) != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def chunked_log_probs(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    vocabulary: int,
    rows: NDArray[np.intp],
    tokens: NDArray[np.int32],
    histories: Sequence[Sequence[int]],
    rollout: RolloutSettings,
) -> tuple[Tensor, Tensor]:
    """Returns the log-probability of each `tokens[i]` given `states[rows[i]]`, and the entropy there.

    `histories` has the tokens before each state. Only the repetition penalty needs them. The entropy has no gradient.
    """

    def chunk(start: int, some: Tensor, own_rows: Tensor, own_tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = adjusted_logits(head(some), histories[start : start + len(some)], rollout)
        log_probs = log_probs_of(logits, own_rows, own_tokens, rollout)
        with torch.no_grad():  # This comes last, because the backward pass recomputes only as far as it needs to.
            every = truncated(logits, rollout).log_softmax(-1).clamp_(min=_LOWEST_LOG_PROB)
            return log_probs, -every.exp().mul_(every).sum(-1)[own_rows]

    size, order, results = max(1, CHUNK_LOGITS // vocabulary), np.argsort(rows, kind="stable"), []
    boundaries = np.searchsorted(rows[order], range(size, len(states), size))
    for number, (some, own) in enumerate(zip(states.split(size), np.split(order, boundaries), strict=True)):
        own_rows, own_tokens = (
            torch.tensor(a, dtype=torch.long, device=states.device) for a in (rows[own] % size, tokens[own])
        )
        arguments = number * size, some, own_rows, own_tokens
        results.append(checkpoint(chunk, *arguments, use_reentrant=False) if len(states) > size else chunk(*arguments))
    original_order = torch.tensor(np.argsort(order), device=states.device)
    log_probs, entropies = (torch.cat(column)[original_order] for column in zip(*results, strict=True))
    return log_probs, entropies
