"""Policy losses. Each takes one sample, and gives a loss for each of its sampled tokens."""

import torch
from torch import Tensor


def clipped(
    log_probs: Tensor, sampler_log_probs: Tensor, advantage: float, clip_low: float = 0.2, clip_high: float = 0.2
) -> Tensor:
    """PPO's objective with DAPO's two bounds. The ratio is to the policy that drew the tokens, however stale it was."""
    return _pessimistic(_exp(log_probs - sampler_log_probs), advantage, clip_low, clip_high)


def gspo(
    log_probs: Tensor, sampler_log_probs: Tensor, advantage: float, clip_low: float = 3e-4, clip_high: float = 4e-4
) -> Tensor:
    """The same for the whole sample, whose ratio is the geometric mean of its tokens'."""
    ratio = _exp((log_probs - sampler_log_probs).mean())
    return _pessimistic(ratio, advantage, clip_low, clip_high).expand_as(log_probs)


def decoupled(
    log_probs: Tensor,
    sampler_log_probs: Tensor,
    old_log_probs: Tensor,
    advantage: float,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    max_weight: float = 2.0,
) -> Tensor:
    """Clips against the policy at the step's start. A truncated weight corrects for the sampler's being another."""
    weight = _exp(old_log_probs - sampler_log_probs).clamp(max=max_weight)
    return weight * clipped(log_probs, old_log_probs, advantage, clip_low, clip_high)


def kl(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """GRPO's estimate of the KL divergence from the reference. It is never negative."""
    log_ratio = reference_log_probs - log_probs
    return _exp(log_ratio) - log_ratio - 1


def _pessimistic(ratio: Tensor, advantage: float, clip_low: float, clip_high: float) -> Tensor:
    if min(clip_low, clip_high) < 0:
        raise ValueError("clip_low and clip_high are distances from 1, and cannot be negative")
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=20).exp()  # the bound only keeps it finite
