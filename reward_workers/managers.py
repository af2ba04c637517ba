"""A manager turns the rewards of a pool into one number."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from infra.messages.sample import Sample

F = TypeVar("F", bound=Callable[..., Any])

REGISTERED: dict[str, Callable[..., Any]] = {}


def manager(name: str) -> Callable[[F], F]:
    """Register a manager, in a file that also has one of the pool's rewards. The config names it in `manager`.

        @manager("worst")
        def worst(rewards: dict[str, float]) -> float:
            return min(rewards.values())

    It gets the arguments that it asks for: `sample`; `rewards`, `weights` and `metrics`, each by the reward's name;
    and its `manager_kwargs`. It runs, returns and fails like a reward.
    """
    if not isinstance(name, str) or name in BUILTIN_MANAGERS:
        raise ValueError('a manager needs a name of its own, as in @manager("mine")')

    def register(function: F) -> F:
        REGISTERED[name] = function
        return function

    return register


def weighted(sample: Sample, rewards: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(weights[name] * value for name, value in rewards.items())


def dapo(
    sample: Sample,
    rewards: Mapping[str, float],
    weights: Mapping[str, float],
    max_tokens: int,
    buffer: int | None = None,
    penalty: float = 1.0,
) -> dict[str, float]:
    """The weighted sum, less a penalty that grows from 0 to `penalty` over the last `buffer` of `max_tokens`."""
    if sample.token_count is None:
        raise ValueError("the sample has no token_count")
    ramp = max_tokens / 5 if buffer is None else buffer
    if not 0 < ramp <= max_tokens:
        raise ValueError("buffer must be above 0, and at most max_tokens")
    overlong = penalty * min(1.0, max(0.0, (sample.token_count - (max_tokens - ramp)) / ramp))
    return {"score": weighted(sample, rewards, weights) - overlong, "overlong_penalty": overlong}


BUILTIN_MANAGERS: dict[str, Callable[..., Any]] = {"weighted": weighted, "dapo": dapo}
