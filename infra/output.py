"""The layout of a run's output folder, and how things are put into it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class OutputFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "run.json"
        self.metrics = root / "metrics.jsonl"
        self.evaluations = root / "evaluations"
        self.shadow = root / "shadow.jsonl"
        self.final = root / "final"
        self.journal = root / "journal"
        self.checkpoints = root / "checkpoints"
        self.weights = root / "weights"
        self.redis = root / "redis"

    def results(self) -> list[Path]:
        """All that the trainer writes, apart from the record."""
        return [self.metrics, self.shadow, self.evaluations, self.final, self.journal, self.checkpoints, self.weights]

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"{step:06d}.jsonl"


def remove(path: Path) -> None:
    """Remove a file or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomically(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write a file or folder at, and rename it to `target`: readers never see a part of it.

    With `durable`, it is on the disk when this returns.
    """
    draft = target.with_name(f".{target.name}.draft")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        if durable:
            for path in (*draft.rglob("*"), draft):
                _sync(path)
        if target.is_dir():
            remove(target)
        draft.replace(target)
        if durable:
            _sync(target.parent)
    finally:
        remove(draft)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
