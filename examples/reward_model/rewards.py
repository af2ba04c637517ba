"""A rule beside the reward model, which would be content with one happy word over and over."""

from rewardstream import Sample


def varied(sample: Sample) -> float:
    """The share of the words that are not repeats."""
    words = sample.response.lower().split()
    return len(set(words)) / len(words) if words else 0.0
