"""An agent worker's side of the weight store at a URL: it builds a local copy of each publication that it needs."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from infra.weights.remote import codec
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.cache import LocalCopies
from infra.weights.remote.manifest import (
    Kind,
    Manifest,
    Part,
    in_parallel,
    manifest_name,
    namespace_of,
    part_name,
)

log = logging.getLogger(__name__)

_MANIFEST_FILE = "publication.json"

_FindManifest = Callable[[str, Kind], Manifest | None]


class WeightsMissing(Exception):
    """The error for a publication that cannot be built from what the store has. A new full set would help."""


class Downloader:
    """The maker of an agent worker's local copies. Workers with the same `cache` share them. Every method blocks.

    A new copy is written beside the old one, and appears only when all its checksums hold. So a sampler can read the
    old copy meanwhile, and a crash cannot leave a delta applied in part, or twice.
    """

    def __init__(self, bucket: Bucket, cache: Path | None) -> None:
        self.bucket, self._cache = bucket, cache
        self._copies: dict[str, LocalCopies] = {}
        self._verified: tuple[str, object] | None = None

    def download(self, publication_id: str, is_newest: Callable[[], bool] = lambda: True) -> bool:
        """Make sure that there is an intact copy, and return True. Raises WeightsMissing or StoreUnavailable.

        A publication that is no longer the newest is not built, and the result is False. While this has waited for its
        turn, another worker may have built a later one, from which no delta leads back.
        """
        for namespace in self._copies.keys() - {namespace_of(publication_id)}:
            self._copies.pop(namespace).close()
        copies = self._copies_of(publication_id)
        with copies.changing():
            if not self._is_intact(publication_id):
                if not is_newest():
                    return False
                copies.publications.discard(publication_id)
                self._catch_up(publication_id)
            self._verified = publication_id, self._file_states(publication_id)
            copies.publications.remove_old(publication_id)
        return True

    def reading(self, publication_id: str) -> AbstractContextManager[Path]:
        """Yields the copy. Raises FileNotFoundError if it is gone, or has changed since `download` has verified it."""
        verified_id, states = self._verified or ("", None)
        if verified_id == publication_id and states != self._file_states(publication_id):
            raise FileNotFoundError(self._folder(publication_id))
        return self._copies_of(publication_id).publications.reading(publication_id)

    def close(self) -> None:
        for copies in list(self._copies.values()):
            copies.close()

    def _catch_up(self, publication_id: str) -> None:
        """Apply deltas to an earlier copy if that works, and otherwise to the newest full set."""
        find = functools.cache(self._find_manifest)
        try:
            if chain := self._chain_from_a_copy(publication_id, find):
                self._build(chain)
                return
        except WeightsMissing as error:
            log.warning("%s. The weights are built from a full set instead", error)
        self._build(self._chain_from_a_full_set(publication_id, find))

    def _chain_from_a_copy(self, publication_id: str, find: _FindManifest) -> list[Manifest]:
        """Return the deltas that lead from a local copy to the publication, or none if they are not all there."""
        chain: dict[str, Manifest] = {}
        if not self._copies_of(publication_id).publications.is_empty():
            while publication_id not in chain and (delta := find(publication_id, "delta")) and delta.base:
                chain[publication_id], publication_id = delta, delta.base
                if self._folder(delta.base).exists():
                    return list(chain.values())[::-1]
        return []

    def _chain_from_a_full_set(self, publication_id: str, find: _FindManifest) -> list[Manifest]:
        deltas: dict[str, Manifest] = {}
        while not (full := find(publication_id, "full")):
            if publication_id in deltas or not (delta := find(publication_id, "delta")) or not delta.base:
                raise WeightsMissing(f"{self._url(manifest_name(publication_id, 'delta'))} is missing or damaged")
            deltas[publication_id], publication_id = delta, delta.base
        return [full, *reversed(deltas.values())]

    def _find_manifest(self, publication_id: str, kind: Kind) -> Manifest | None:
        """Return an upload's manifest, or None if it is missing or damaged."""
        try:
            manifest = Manifest.model_validate_json(self.bucket.read(manifest_name(publication_id, kind)) or b"")
        except ValueError:
            return None
        return manifest if (manifest.id, manifest.kind) == (publication_id, kind) else None

    def _build(self, chain: Sequence[Manifest]) -> None:
        """Write the last publication of the chain. Each part is read once and written once, however long the chain."""
        first, last = chain[0], chain[-1]
        numbers = [{stored.part: number for number, stored in enumerate(each.parts)} for each in chain]

        def build_part(part: Part, checksum: str) -> None:
            data = part.read(self._folder(first.base)) if first.base else part.zeros()
            for manifest, number_of in zip(chain, numbers, strict=True):
                if part in number_of and manifest.parts[number_of[part]].size:
                    self._apply(part_name(manifest.id, manifest.kind, number_of[part]), data)
            if codec.checksum(data) != checksum:
                source = f"the copy in {self._folder(first.base)}" if first.base else "a full set"
                raise WeightsMissing(
                    f"{part.file} of {last.id} has a wrong checksum, so a delta or {source} is damaged"
                )
            part.write(draft, data)

        with self._copies_of(last.id).publications.writing(last.id) as draft:
            for path in {draft / stored.part.file for stored in last.parts}:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            in_parallel(build_part, [each.part for each in last.parts], [each.checksum for each in last.parts])
            (draft / _MANIFEST_FILE).write_text(last.model_dump_json())
        log.info("downloaded %.3g MB for the weights %s", sum(each.size for each in chain) / 1e6, last.id)

    def _apply(self, name: str, data: codec.Bytes) -> None:
        if (encoded := self.bucket.read(name)) is None:
            raise WeightsMissing(f"{self._url(name)} is missing")
        try:
            codec.apply(encoded, data)
        except ValueError:
            raise WeightsMissing(f"{self._url(name)} is damaged") from None

    def _is_intact(self, publication_id: str) -> bool:
        """Whether there is a copy with the right checksums. Another worker or an earlier process may have made it."""
        folder = self._folder(publication_id)
        if self._verified == (publication_id, self._file_states(publication_id)):
            return True
        try:
            manifest = Manifest.model_validate_json((folder / _MANIFEST_FILE).read_bytes())
            sizes = {part.file: part.offset + part.length for part, _, _ in manifest.parts}
            if any((folder / file).stat().st_size != size for file, size in sizes.items()):
                return False
        except (FileNotFoundError, ValueError):
            return False
        return all(in_parallel(lambda each: codec.checksum(each.part.read(folder)) == each.checksum, manifest.parts))

    def _file_states(self, publication_id: str) -> object:
        """Return a value that changes when a file of the copy is written to or removed."""
        files = (path for path in self._folder(publication_id).rglob("*") if path.is_file())
        return {path: (status.st_size, status.st_mtime_ns) for path in files for status in [path.stat()]}

    def _copies_of(self, publication_id: str) -> LocalCopies:
        if (namespace := namespace_of(publication_id)) not in self._copies:
            self._copies[namespace] = LocalCopies(self._cache, namespace)
        return self._copies[namespace]

    def _folder(self, publication_id: str) -> Path:
        return Path(self._copies_of(publication_id).publications.location(publication_id))

    def _url(self, name: str) -> str:
        return f"{self.bucket.address}/{name}"
