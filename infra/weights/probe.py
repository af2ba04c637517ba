"""The weight probe: a test of whether a server has really loaded a publication. This needs no torch.

The trainer publishes its log-probabilities of a few short passages, and the server's are compared with them. In bf16
the two differ by rounding, often by more than a whole step changes them. So no test here assumes a size for that
noise. Each passage is an independent trial, and a server counts as stale only if every passage says so.
"""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, model_validator

from infra.errors import RunError

PROBE_FILE = "probe.json"

_RESOLUTION = 1e-4  # Two fp32 implementations of one model may differ by this much.
# A server has another model if it is farther from the trainer than both this distance and this multiple of the noise.
_OTHER_MODEL_DISTANCE = 0.25
_OTHER_MODEL_NOISE_FACTOR = 5


class ProbeReading(BaseModel):
    """The result of an earlier probe of one server, with which the next probe is compared."""

    served: list[float]
    """The server's log-probabilities of the passages."""
    expected: list[float]
    """The trainer's log-probabilities, under the weights that the server had been given."""


class Probe(BaseModel):
    """A few short passages with the trainer's log-probabilities of them, stored in a publication's folder."""

    format: Literal[2] = 2
    passages: list[list[int]] = []
    log_probs: list[float] = []
    """The trainer's log-probabilities of all passages, one after the other, each without its first token."""
    earlier: list[list[float]] = []
    """The log-probabilities under the untrained weights and some earlier publications, as a failed load would give."""
    noise: float = 0.0
    """How far the trainer's own log-probabilities move when its activations are disturbed as bf16 would round them."""

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, stored: Any) -> Any:
        """Format 1 has no field `format`, and has a single passage in `ids`."""
        return {**stored, "passages": [stored["ids"]]} if isinstance(stored, dict) and stored.get("ids") else stored

    @classmethod
    def load(cls, folder: Path) -> "Probe":
        """Read a publication's probe. Raises RunError if this release cannot read it."""
        try:
            return cls.model_validate_json((folder / PROBE_FILE).read_bytes())
        except ValidationError as error:
            raise RunError(f"{folder / PROBE_FILE} is damaged, or from a later release than this worker") from error

    def save(self, folder: Path) -> None:
        (folder / PROBE_FILE).write_text(self.model_dump_json())

    def problem(self, served: Sequence[float], last: ProbeReading | None = None) -> str | None:
        """Return why `served` cannot come from the published weights, or None. `last` is the server's last reading."""
        if last and len(last.served) == len(served) and self._is_unchanged(served, last):
            return "its log-probabilities are still those of earlier weights, although the trainer's have changed"
        if any(self._is_nearer_to(earlier, served) for earlier in self.earlier):
            return "its log-probabilities are still those of earlier weights"
        gap = distance(served, self.log_probs)
        if not gap <= max(_OTHER_MODEL_DISTANCE, _OTHER_MODEL_NOISE_FACTOR * self.noise):
            return f"its log-probabilities are typically {gap:.2f} from the trainer's. Is it the same model?"
        return None

    def reading(self, served: Sequence[float], last: ProbeReading | None) -> ProbeReading:
        """Return the reading to keep for the next probe.

        The last reading is kept while the server's answer stays the same, so that the trainer's small changes add up.
        """
        return (
            last if last and last.served == list(served) else ProbeReading(served=list(served), expected=self.log_probs)
        )

    def _is_unchanged(self, served: Sequence[float], last: ProbeReading) -> bool:
        """Whether the server repeats its last answer, although the trainer's has changed on every passage.

        This catches a step that is smaller than the noise: new weights round differently, and old ones do not.
        """
        enough = max(_RESOLUTION, distance(last.served, last.expected) / 10)
        moves = zip(self._by_passage(self.log_probs, last.expected), self._by_passage(served, last.served), strict=True)
        return all(trainer > enough and server < trainer / 20 for trainer, server in moves)

    def _is_nearer_to(self, earlier: Sequence[float], served: Sequence[float]) -> bool:
        """Whether the server is nearer to earlier weights on every passage, and at least twice as near overall.

        This catches a server whose answers never repeat exactly, once training has moved farther than the noise.
        """
        gaps = zip(self._by_passage(served, earlier), self._by_passage(served, self.log_probs), strict=True)
        twice_as_near = distance(served, earlier) < distance(served, self.log_probs) / 2
        return twice_as_near and all(new > old + _RESOLUTION for old, new in gaps)

    def _by_passage(self, some: Sequence[float], others: Sequence[float]) -> list[float]:
        """Return the mean absolute difference in each passage."""
        differences = [abs(a - b) for a, b in zip(some, others, strict=True)]
        ends = accumulate((len(passage) - 1 for passage in self.passages), initial=0)
        return [statistics.fmean(differences[start:end]) for start, end in pairwise(ends)]


def distance(some: Sequence[float], others: Sequence[float]) -> float:
    """Return the median absolute difference, which ignores the few tokens that rounding has sent to other experts."""
    differences = [abs(a - b) for a, b in zip(some, others, strict=True)]
    return math.inf if any(map(math.isnan, differences)) else statistics.median(differences)
