"""What an agent loop asks of a generation backend, and what it gets back."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Request:
    prompt: tuple[int, ...]
    seed: int | None
    """Decides this sample's random draws, whatever it is batched with. None is greedy."""


@dataclass(frozen=True, slots=True)
class Completion:
    ids: list[int]
    """Exactly what was sampled, with the end token or the tokens of the stop string."""
    log_probs: list[float]
    text: str
    """Without special tokens, and up to the stop string."""
    stop_reason: str
