"""The folder in which the indexes are kept. Nothing is written to a run's own folder, which may be read-only."""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)

_UNUSED_DAYS = 30
_LOCK = "lock"


@contextlib.contextmanager
def open_cache() -> Iterator[tuple[Path, Path]]:
    """Yield the cache's folder, and a temporary folder. If the cache cannot be written, the temporary one is both."""
    with tempfile.TemporaryDirectory(prefix="rewardstream-dashboard-", ignore_cleanup_errors=True) as scratch:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rewardstream", "index")
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=cache).close()
        except OSError as error:
            log.warning(
                "cannot write to %s (%s), so the index lasts only until this command ends", cache, error.strerror
            )
            cache = Path(scratch)
        _remove_unused(cache)
        yield cache, Path(scratch)


def index_folder(cache: Path, run_folder: Path) -> Path:
    return cache.absolute() / hashlib.sha256(os.fsencode(run_folder.resolve())).hexdigest()[:16]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other dashboards from changing an index. The lock file's time says when the index was last used."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _remove_unused(cache: Path) -> None:
    for lock in cache.glob(f"*/{_LOCK}"):
        with contextlib.suppress(OSError):
            if time.time() - lock.stat().st_mtime > _UNUSED_DAYS * 24 * 3600:
                shutil.rmtree(lock.parent)
