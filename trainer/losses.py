"""Policy losses, for each token. The caller takes the mean over the whole step."""

import torch
from torch import Tensor


def clipped(log_probs: Tensor, sampler_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's clipped objective, negated. The ratio is to the policy that drew the tokens, however stale it was."""
    ratio = (log_probs - sampler_log_probs).clamp(max=20).exp()  # the bound only keeps exp() finite
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
