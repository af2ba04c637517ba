"""The local folders in which the trainer and the agent workers keep their copies of the weights."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from infra.errors import InputError, RunError
from infra.output import full_disk_cause
from infra.weights.shared_folder import SharedFolderStore


class LocalCopies:
    """One folder in `trainer.weights_cache`. Processes may share it, and the last one to close it removes it."""

    def __init__(self, cache: Path | None, name: str) -> None:
        self._cache, self._name = cache, name
        self._root = _cache_path(cache) / name
        self._in_use: IO[bytes] | None = None
        self.publications = SharedFolderStore(self._root / "publications", keep=1)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock under which a copy is made, so that the processes that share the folder make it only once."""
        try:
            open_cache(self._cache)
            if self._in_use is None or not self._root.exists():
                self._in_use = self._locked("users.lock", fcntl.LOCK_SH)
            with self._locked("change.lock", fcntl.LOCK_EX):
                yield
        except Exception as error:
            if not (cause := full_disk_cause(error)):
                raise
            advice = "It needs room for two copies of the weights. Free some space, or set trainer.weights_cache"
            raise RunError(f"cannot write to {self._root}: {cause}. {advice}") from None

    def close(self) -> None:
        if self._in_use:
            with self._in_use, contextlib.suppress(BlockingIOError):
                fcntl.flock(self._in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self._root, ignore_errors=True)
            self._in_use = None

    def _locked(self, name: str, operation: int) -> IO[bytes]:
        """Return an open, locked file. The folder's last user may remove the file while this waits for the lock."""
        while True:
            self._root.mkdir(exist_ok=True)
            file = (self._root / name).open("a+b")
            fcntl.flock(file, operation)
            if os.fstat(file.fileno()).st_nlink:
                return file
            file.close()


def open_cache(cache: Path | None) -> None:
    """Create `trainer.weights_cache`, or its default. Raises InputError if that folder cannot be used."""
    path = _cache_path(cache)
    try:
        path.mkdir(mode=0o777 if cache else 0o700, parents=True, exist_ok=True)
        if cache is None and path.lstat().st_uid != os.getuid():
            raise InputError(f"{path} belongs to another user. Name a folder of your own in trainer.weights_cache")
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"trainer.weights_cache: cannot write to {path}: {error.strerror}") from None


def _cache_path(cache: Path | None) -> Path:
    return cache or Path(tempfile.gettempdir(), f"rewardstream-weights-{os.getuid()}")
