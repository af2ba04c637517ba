"""Reading and writing the objects under `trainer.weights_url`. This is the only module that calls fsspec."""

import contextlib
import errno
import functools
import posixpath
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from infra.errors import InputError, RunError
from infra.weights.remote.address import StoreAddress

T = TypeVar("T")

_DRIVER_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
# These errors of drivers are mistakes in the settings, and have no standard type.
_CREDENTIAL_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_MISTAKES = (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError, TypeError, ValueError)
_LONGEST_REASON = 300
_RETRY_SECONDS = (0.1, 0.3)


class StoreUnavailable(Exception):
    """The error of a request that the weight store has not served. Its message has no credentials."""

    def __init__(self, address: StoreAddress, reason: str, *, is_mistake: bool = False) -> None:
        super().__init__(f"the weight store {address} is unavailable: {reason}")
        self.reason = reason
        self.is_mistake = is_mistake
        """Whether the cause lies in the settings, such as wrong credentials, and is not likely to pass."""


class Bucket:
    """The objects under one URL, by their relative names. Every method blocks, and may raise StoreUnavailable."""

    def __init__(self, url: str) -> None:
        self.address = StoreAddress.parse(url)
        self._requests: set[object] = set()
        self._last_answer = 0.0

    @property
    def silent_seconds(self) -> float:
        """How long requests have been waiting without any of them ending."""
        return time.monotonic() - self._last_answer if self._requests else 0.0

    def check(self, *, for_writing: bool) -> None:
        """Raise InputError if the driver is missing, there is no such bucket, or the credentials are refused."""
        name = f"rewardstream-check-{secrets.token_hex(8)}"
        try:
            self._check_bucket_exists()
            if for_writing:
                self.write(name, b"")
            self.read(name)
            self.delete([name] if for_writing else [])
        except StoreUnavailable as error:
            if not error.is_mistake:
                raise
            problem = f"cannot {'write to' if for_writing else 'read from'} {self.address}: {error.reason}"
            raise InputError(f"trainer.weights_url: {problem}. Are the URL and the credentials right?") from None

    def read(self, name: str) -> bytes | None:
        """Return an object's content, or None if there is no such object."""
        return self._transfer(_read, name)

    def write(self, name: str, content: bytes) -> None:
        self._transfer(functools.partial(_write, content=content), name)

    def names_in(self, folder: str) -> list[str]:
        with self._request() as (files, root), contextlib.suppress(FileNotFoundError):
            files.invalidate_cache()
            return [f"{folder}/{posixpath.basename(path)}" for path in files.ls(f"{root}/{folder}", detail=False)]
        return []

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with self._request() as (files, root), contextlib.suppress(FileNotFoundError):
                files.rm_file(f"{root}/{name}")

    def remove_if_empty(self, folder: str) -> None:
        """Remove an empty folder, on a file system that has folders."""
        with self._request() as (files, root), contextlib.suppress(OSError):
            if not _has_buckets(files) and not self.names_in(folder):
                files.rmdir(f"{root}/{folder}")

    def _transfer(self, transfer: Callable[[Any, str], T], name: str) -> T:
        """Read or write an object, in a few attempts.

        A full set has hundreds of parts. If one lost request started it again, a busy store might never finish it.
        """
        delays = iter(_RETRY_SECONDS)
        while True:
            try:
                with self._request() as (files, root):
                    return transfer(files, f"{root}/{name}")
            except StoreUnavailable as error:
                if error.is_mistake or (delay := next(delays, None)) is None:
                    raise
            time.sleep(delay)

    def _check_bucket_exists(self) -> None:
        """Some servers would create a misspelt bucket. Credentials for a part of a bucket may not be allowed to ask."""
        with self._request() as (files, root), contextlib.suppress(PermissionError):
            # `exists` is also false after other errors, and listing a bucket that does exist could take long.
            if _has_buckets(files) and not files.exists(name := root.partition("/")[0]):
                try:
                    files.ls(name)
                except FileNotFoundError:
                    raise FileNotFoundError(f"there is no bucket {name!r}") from None

    @functools.cached_property
    def _file_system(self) -> tuple[Any, str]:
        import fsspec

        protocol = fsspec.core.split_protocol(self.address.url)[0] or "file"
        try:
            fsspec.get_filesystem_class(protocol)
        except ValueError:
            raise InputError(f"trainer.weights_url: fsspec has no driver for {protocol}://. Try s3://") from None
        except ImportError as error:
            advice = f"Run `pip install {_DRIVER_PACKAGES[protocol]}`" if protocol in _DRIVER_PACKAGES else error
            raise InputError(f"trainer.weights_url: the driver for {protocol}:// is not installed. {advice}") from None
        files, root = fsspec.core.url_to_fs(self.address.url, skip_instance_cache=True, **self.address.options)
        return files, root.rstrip("/")

    @contextlib.contextmanager
    def _request(self) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the URL's path in it. Each driver has errors of its own, so all are caught."""
        if not self._requests:
            self._last_answer = time.monotonic()
        self._requests.add(request := object())
        try:
            yield self._file_system
        except InputError:
            raise
        except Exception as error:
            reason = " ".join(self.address.redact(str(error) or type(error).__name__).split())[:_LONGEST_REASON]
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                advice = "Nothing is lost: free some space, and the same command resumes the run"
                raise RunError(f"cannot write to {self.address}: {reason}. {advice}") from None
            is_mistake = isinstance(error, _MISTAKES) or type(error).__name__ in _CREDENTIAL_ERRORS
            raise StoreUnavailable(self.address, reason.rstrip("."), is_mistake=is_mistake) from None
        finally:
            self._requests.discard(request)
            self._last_answer = time.monotonic()


def _read(files: Any, path: str) -> bytes | None:
    try:
        return bytes(files.cat_file(path))
    except FileNotFoundError:
        return None


def _write(files: Any, path: str, content: bytes) -> None:
    if not _has_buckets(files):
        # A full set may be uploaded twice. Unlike an object, a file would be torn for a worker that is reading it.
        if _read(files, path) == content:
            return
        files.makedirs(posixpath.dirname(path), exist_ok=True)  # In an object store, this would make a bucket.
    files.pipe_file(path, content)


def _has_buckets(files: Any) -> bool:
    """Whether a file system is an object store. The drivers of those are asynchronous, and their paths have no root."""
    return bool(files.async_impl and not files.root_marker)
