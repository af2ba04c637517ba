"""What a folder of published weights has beside its tensors. This needs no torch."""

import contextlib
import fcntl
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from infra.output import remove

ADAPTER_CONFIG = "adapter_config.json"
_PROBE = "probe.json"

# Mean distances between log-probabilities. Two bf16 implementations of one model stay well within the first.
_TOLERANCE, _NOISE = 0.25, 1e-3


class Probe(BaseModel):
    """Ids with the trainer's log-probabilities of all but the first, to check a server against."""

    ids: list[int] = []
    log_probs: list[float] = []
    earlier: list[list[float]] = []
    """The same under the untrained weights and the last published ones: what a failed load would leave."""

    def save(self, folder: Path) -> None:
        (folder / _PROBE).write_text(self.model_dump_json())

    def problem(self, served: Sequence[float]) -> str | None:
        gap = _distance(served, self.log_probs)
        if gap > _NOISE and any(_distance(served, earlier) < gap / 2 for earlier in self.earlier):
            return "its log-probabilities are still those of earlier weights"
        if not gap <= _TOLERANCE:
            return f"its log-probabilities are {gap:.2f} from the trainer's on average. Is it the same model?"
        return None


@contextlib.contextmanager
def in_use(folder: Path) -> Iterator[Probe]:
    """Keep the trainer from removing the folder. Raises FileNotFoundError if it has."""
    with (folder / _PROBE).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield Probe.model_validate_json((folder / _PROBE).read_bytes())


def remove_unless_in_use(folder: Path) -> None:
    with contextlib.suppress(BlockingIOError), (folder / _PROBE).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (folder / _PROBE).unlink()
    if not (folder / _PROBE).exists():
        remove(folder)


def _distance(some: Sequence[float], others: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(some, others, strict=True))
