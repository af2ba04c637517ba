"""The distribution that tokens are drawn from. The sampler and the trainer both get it here, so they agree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infra.settings.schema import RolloutSettings


def adjusted_logits(logits: Tensor, histories: Sequence[Sequence[int]], rollout: RolloutSettings) -> Tensor:
    """Apply the repetition penalty and the temperature. Each row's history is read only if there is a penalty."""
    logits = logits.float()
    if (penalty := rollout.repetition_penalty) != 1:
        seen = torch.zeros(logits.shape, dtype=torch.bool)
        for row, history in enumerate(histories):
            seen[row, torch.tensor(history, dtype=torch.long)] = True
        penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(seen.to(logits.device), penalised, logits)
    return logits if rollout.temperature == 1 else logits / rollout.temperature


def truncated(logits: Tensor, rollout: RolloutSettings) -> Tensor:
    """Return the logits with minus infinity for the tokens that top-k, then top-p, then min-p leave out.

    Tokens with equal logits are all kept or all left out.
    """
    if rollout.top_k <= 0 and rollout.top_p == 1 and rollout.min_p == 0:
        return logits
    with torch.no_grad():
        best = logits.amax(-1, keepdim=True)
        cutoff = best + torch.tensor(rollout.min_p).log()
        if rollout.top_k > 0 or rollout.top_p < 1:
            vocabulary = logits.shape[-1]
            top = logits.topk(min(rollout.top_k, vocabulary) if rollout.top_k > 0 else vocabulary).values
            if rollout.top_p < 1:
                last = (top.softmax(-1).cumsum(-1) < rollout.top_p).sum(-1, keepdim=True)
                top = top.gather(-1, last.clamp(max=top.shape[-1] - 1))
            cutoff = torch.maximum(cutoff, top[:, -1:])
    return logits.masked_fill(logits < cutoff, -torch.inf)


def log_probs_of(logits: Tensor, rows: Tensor, tokens: Tensor, rollout: RolloutSettings) -> Tensor:
    """Return the log-probability of `tokens[i]` in the truncated distribution of the adjusted `logits[rows[i]]`.

    Training may have pushed a sampled token out of the truncated set. It is added back, so the result stays finite.
    """
    kept = truncated(logits, rollout)
    chosen, total = logits[rows, tokens], kept.logsumexp(-1)[rows]
    if kept is not logits:
        total = torch.where(kept[rows, tokens].isinf(), torch.logaddexp(total, chosen), total)
    return chosen - total
