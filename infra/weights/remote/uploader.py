"""The trainer's side of the weight store at a URL: it uploads deltas and full sets, and removes old ones."""

import contextlib
import hashlib
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from infra.errors import RunError
from infra.output import atomically
from infra.weights.remote import codec
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.cache import LocalCopies
from infra.weights.remote.manifest import (
    Kind,
    Manifest,
    Part,
    StoredPart,
    folder_name,
    in_parallel,
    manifest_name,
    part_name,
    parts_of,
    upload_of,
)

MOST_DELTAS = 32
"""A full set is due after this many deltas."""
_DELTAS_PER_FULL_SIZE = 2  # It is due sooner if the deltas together are this many times as large as a full set.
_FULL_SETS_KEPT = 2  # A worker may still be downloading the one before the newest.


class Uploader:
    """The writer of one trainer's publications. The first is a full set, and every later one is a delta.

    Every method blocks, and may be called again after StoreUnavailable. One thread may upload a full set while another
    goes on publishing. `fence` raises if another trainer has taken over, whose objects this one must not remove.
    """

    def __init__(self, bucket: Bucket, namespace: str, cache: Path | None, fence: Callable[[], None]) -> None:
        self.bucket, self._namespace, self._fence = bucket, namespace, fence
        self._copies = LocalCopies(cache, f"{folder_name(namespace)}-trainer")
        self._lock = threading.Lock()
        self._newest: Manifest | None = None
        self._kept: list[str] = []
        """The ids of the publications whose objects stay, from the oldest to the one that is being uploaded."""
        self._sizes: dict[Kind, dict[str, int]] = {"full": {}, "delta": {}}

    @property
    def location(self) -> str:
        """The URL of the run's objects, for messages."""
        return f"{self.bucket.address}/{folder_name(self._namespace)}"

    def new_id(self, version: int) -> str:
        return f"{version:06d}-{self._namespace}-{secrets.token_hex(4)}"

    @contextlib.contextmanager
    def writing(self, publication_id: str) -> Iterator[Path]:
        with self._copies.changing():
            if self._newest is None:
                self._copies.publications.clear()  # A killed trainer has left its copies.
            with self._copies.publications.writing(publication_id) as folder:
                yield folder

    def upload(self, publication_id: str) -> None:
        """Upload a publication that has been written, as a delta if there is one before it."""
        with self._lock:
            base = self._newest
            self._kept += [] if publication_id in self._kept else [publication_id]
        if base is None:
            self.remove_old_uploads()  # An earlier trainer's weights are no longer announced.
        manifest = self._upload(publication_id, base)
        self._fence()
        with self._lock:
            self._newest, self._sizes[manifest.kind][publication_id] = manifest, manifest.size
        self._copies.publications.remove_old(publication_id)  # This is slow, and the event loop needs the lock.

    @property
    def is_full_set_due(self) -> bool:
        with self._lock:
            if not (fulls := self._sizes["full"]):
                return False
            last = max(fulls, key=self._kept.index)
            since = self._kept[self._kept.index(last) + 1 :]
            deltas = [size for each, size in self._sizes["delta"].items() if each in since]
            return len(deltas) >= MOST_DELTAS or sum(deltas) >= _DELTAS_PER_FULL_SIZE * fulls[last]

    def upload_full_set(self) -> None:
        """Upload the newest publication as a full set. Workers that have the one before still take its delta."""
        with contextlib.ExitStack() as stack:
            with self._lock:
                if (newest := self._newest) is None:
                    return
                with contextlib.suppress(FileNotFoundError):  # The checksums then show that the copy is gone.
                    stack.enter_context(self._copies.publications.reading(newest.id))
            manifest = self._upload(newest.id, None, expected=newest)
        with self._lock:
            self._sizes["full"][newest.id] = manifest.size
            oldest = sorted(self._sizes["full"], key=self._kept.index)[-_FULL_SETS_KEPT:][0]
            self._kept = self._kept[self._kept.index(oldest) :]
            for kind, sizes in self._sizes.items():
                self._sizes[kind] = {each: size for each, size in sizes.items() if each in self._kept}

    def remove_old_uploads(self) -> None:
        """Remove the run's objects that no worker needs, and what a killed trainer or a failed upload has left."""
        names = self.bucket.names_in(folder_name(self._namespace))
        self._fence()  # A successor writes only after it has taken over, so none of its objects has been listed.
        with self._lock:
            old = [name for name in names if (upload := upload_of(name)) and not self._is_needed(*upload)]
        for manifests_first in (True, False):
            in_parallel(self.bucket.delete, ([name] for name in old if name.endswith(".json") == manifests_first))

    def clear(self) -> None:
        with self._lock:
            self._kept, self._newest, self._sizes = [], None, {"full": {}, "delta": {}}
        self.remove_old_uploads()
        self.bucket.remove_if_empty(folder_name(self._namespace))

    def close(self) -> None:
        self._copies.close()

    def _is_needed(self, publication_id: str, kind: str) -> bool:
        """Full sets are uploaded by the thread that removes, so only the very first can be under way now."""
        is_abandoned = kind == "full" and self._newest is not None and publication_id not in self._sizes["full"]
        return publication_id in self._kept and not is_abandoned

    def _upload(self, publication_id: str, base: Manifest | None, expected: Manifest | None = None) -> Manifest:
        """Upload a publication's parts, and then its manifest. With `expected`, the parts must have its checksums."""
        kind: Kind = "delta" if base else "full"
        folder = Path(self._copies.publications.location(publication_id))
        known = {part: checksum for manifest in (base, expected) if manifest for part, checksum, _ in manifest.parts}

        def upload_part(number: int, part: Part) -> StoredPart:
            data, earlier = part.read(folder), None
            checksum = codec.checksum(data)
            if expected and checksum != known[part]:
                raise RunError(f"the trainer's copy of the weights in {folder} is damaged. The same command resumes")
            if base and checksum == known.get(part):
                return StoredPart(part, checksum, 0)
            if base and part in known:
                earlier = part.read(Path(self._copies.publications.location(base.id)))
                earlier = earlier if codec.checksum(earlier) == known[part] else None
            self.bucket.write(part_name(publication_id, kind, number), encoded := codec.encode(data, earlier))
            return StoredPart(part, checksum, len(encoded))

        if not (parts := list(known if expected else parts_of(folder))):
            raise RunError(f"the trainer's copy of the weights in {folder} is gone. The same command resumes")
        stored = in_parallel(upload_part, itertools.count(), parts)
        manifest = Manifest(id=publication_id, base=base.id if base else None, parts=stored)
        self.bucket.write(manifest_name(publication_id, kind), manifest.model_dump_json().encode())
        return manifest


def namespace_in(path: Path) -> str:
    """Return the namespace of an output folder's objects, from a file there that is created on first use.

    The file outlives `--fresh`, so that a new run removes what the old one has left. Its inode counts too, because a
    copy of the output folder is another run.
    """
    if not path.exists():
        with atomically(path) as draft:
            draft.write_text(secrets.token_hex(16))
    return hashlib.sha256(b"%b %d" % (path.read_bytes(), path.stat().st_ino)).hexdigest()[:16]
