"""The folder in which a machine keeps the indexes of its data, and the results that were computed from them.

A file's name is a digest of everything that its content depends on, so a file is never outdated: it is only no longer
asked for. A process has a shared lock on each index that it uses or writes, and files without a lock may be deleted.
"""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from infra.messages.values import pack, unpack
from infra.output import commit

T = TypeVar("T")

_KEPT_SECONDS = 30 * 24 * 3600
_DRAFT = ".draft"
_SECONDS_TO_LOCK_A_DRAFT = 2
_PACKAGES = ("producers", "infra.messages", "infra.models")


def cache_folder() -> Path:
    """Return our folder among those that the Hugging Face cache has for other libraries."""
    from huggingface_hub import constants

    return Path(os.environ.get("HF_ASSETS_CACHE") or constants.HF_ASSETS_CACHE).expanduser() / "rewardstream"


def digest(*values: Any) -> str:
    return hashlib.sha256(pack(values)).hexdigest()[:24]


@cache
def code_version() -> str:
    """Return a digest of the code that reads and measures rows. Another release may accept other rows."""
    paths = (path for package in _PACKAGES for path in sorted(Path(str(files(package))).rglob("*.py")))
    return digest(*(path.read_bytes() for path in paths))


def hold(path: Path) -> BinaryIO:
    """Open a file of the cache, which keeps it from being deleted until it is closed. Raises OSError."""
    file = path.open("rb")
    with contextlib.suppress(OSError):  # The folder may be read-only, or on a file system without locks.
        fcntl.flock(file, fcntl.LOCK_SH)
        os.utime(path)
    return file


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft that becomes `path` at the end. Any number of processes may write the same file at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(_DRAFT, dir=path.parent)
    os.close(descriptor)
    try:
        with hold(draft := Path(name)):
            yield draft
            commit(draft, path)
    finally:
        Path(name).unlink(missing_ok=True)


def remembered(key: str, compute: Callable[[], T]) -> T:
    """Return the small result that is stored under `key`. If there is none, compute it, and store it if possible."""
    path = cache_folder() / f"{key}.result"
    with contextlib.suppress(OSError, TypeError, ValueError), hold(path) as file:
        stored: T
        stored, checksum = unpack(file.read())
        if checksum == digest(stored):
            return stored
    result = compute()
    with contextlib.suppress(OSError), writing(path) as draft:
        draft.write_bytes(pack([result, digest(result)]))
    return result


def delete_unused(replaced_prefix: str) -> None:
    """Delete old files, drafts of killed processes, and files whose name has this prefix, unless they are in use."""
    for path in cache_folder().glob("*"):
        with contextlib.suppress(OSError):
            kept_seconds = _SECONDS_TO_LOCK_A_DRAFT if path.suffix == _DRAFT else _KEPT_SECONDS
            if path.name.startswith(replaced_prefix) or time.time() - path.stat().st_mtime > kept_seconds:
                with path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
