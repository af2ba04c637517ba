"""Publications on a disk that several processes share: in the output folder, or as local copies of those at a URL."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from infra.output import atomically, remove
from infra.weights.probe import PROBE_FILE

_LOCK_FILE = PROBE_FILE  # The trainers and agent workers of every release lock this file, so they can share a folder.


class SharedFolderStore:
    """A folder with one sub-folder for each publication. A reader holds a shared lock on a file in it."""

    def __init__(self, root: Path, keep: int = 2) -> None:
        self._root, self._keep = root, keep

    @contextlib.contextmanager
    def writing(self, publication_id: str) -> Iterator[Path]:
        """Yields an empty folder to fill. Readers see all its files once the block has ended, and none before."""
        # The files need not survive a crash of the machine, because a trainer publishes again when it starts.
        with atomically(self._root / publication_id, durable=False) as folder:
            folder.mkdir()
            (folder / _LOCK_FILE).touch()
            yield folder

    @contextlib.contextmanager
    def reading(self, publication_id: str) -> Iterator[Path]:
        """Yields the publication's folder, which stays until the block ends. Raises FileNotFoundError if it is gone."""
        lock = self._root / publication_id / _LOCK_FILE
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            lock.stat()  # The trainer may have removed the publication while this waited for the lock.
            yield lock.parent

    def remove_old(self, current_id: str) -> None:
        """Keeps the current publication and the newest others, `keep` in all, and any that is being read."""
        others = sorted(
            set(self._root.iterdir()) - {self._root / current_id}, key=lambda path: -path.stat().st_mtime_ns
        )
        for folder in others[self._keep - 1 :]:
            _remove_unless_locked(folder)

    def discard(self, publication_id: str) -> None:
        """Remove a damaged publication, and what a killed writer has left. No other writer may be at work."""
        for path in (self._root / publication_id, *self._root.glob(".*.draft")):
            remove(path)

    def is_empty(self) -> bool:
        return not any(self._root.glob("*"))

    def clear(self) -> None:
        remove(self._root)

    def location(self, publication_id: str) -> str:
        return str(self._root / publication_id)


def _remove_unless_locked(folder: Path) -> None:
    lock = folder / _LOCK_FILE
    with contextlib.suppress(BlockingIOError), lock.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock.unlink()
    if not lock.exists():
        remove(folder)
