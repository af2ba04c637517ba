"""Finding the files of each batch of samples in an output folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from infra.errors import RunError
from infra.output import OutputFolder


class FileChanged(RunError):
    """The error for a file that the run has replaced since it was listed. The next listing has the new file."""


class FileVersion(NamedTuple):
    """A file as it was when it was listed."""

    path: str
    size: int
    modified_ns: int

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            file = Path(self.path).open("rb")  # noqa: SIM115
        except FileNotFoundError:
            raise FileChanged(f"{self.path} has just been removed") from None
        with file:
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
                raise FileChanged(f"{self.path} has just been replaced")
            yield file


class StoredBatch(NamedTuple):
    """The files of one step or one evaluation. A step that failures have stopped has no archive."""

    name: str
    """Such as "train-12", "eval-10", "offline/eval-000010" or "baselines/MODEL"."""
    kind: str
    """"train", "eval" for the run's own evaluations, or "offline" for those of the command `eval`."""
    step: int
    archive: FileVersion | None
    failures: FileVersion | None

    @property
    def size(self) -> int:
        return sum(file.size for file in (self.archive, self.failures) if file)


def list_batches(output: OutputFolder) -> list[StoredBatch]:
    """Return the folder's batches: the steps in order, then the evaluations, then the offline evaluations."""
    batches = []
    for kind, folder, suffix in (("train", output.archive, ""), ("eval", output.evaluations, "-eval")):
        archives = {int(step): file for step, file in _files(folder, r"([0-9]+)")}
        failures = {int(step): file for step, file in _files(output.failures, rf"([0-9]+){suffix}")}
        for step in sorted(archives.keys() | failures.keys()):
            batches.append(StoredBatch(f"{kind}-{step}", kind, step, archives.get(step), failures.get(step)))
    for name, file in sorted(_files(output.offline, r"(eval-[0-9]+(?:-\w+)?)")):
        batches.append(StoredBatch(f"offline/{name}", "offline", int(name.split("-")[1]), file, None))
    for name, file in sorted(_files(output.baselines, r"([^.].*)")):
        batches.append(StoredBatch(f"baselines/{name}", "offline", 0, file, None))
    return batches


def _files(folder: Path, stem_pattern: str) -> Iterator[tuple[str, FileVersion]]:
    """Yield each JSON Lines file whose name matches, with the text of the pattern's group."""
    pattern = re.compile(rf"{stem_pattern}\.jsonl")
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if match := pattern.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    yield match[1], FileVersion(entry.path, status.st_size, status.st_mtime_ns)
