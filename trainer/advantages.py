"""From a group's rewards to how much each sample is to be reinforced."""

import statistics
from collections.abc import Sequence


def grpo(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from the group's mean, in sample standard deviations. Equal rewards give exact zeros."""
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]
