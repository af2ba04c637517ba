"""The names of the objects in a weight store, and the manifest that describes an upload.

An *upload* is a publication's files, either as a full set or as a delta from the publication before. Each file is cut
into parts. An upload has one object for each part that differs from its base, and a manifest, which is written last.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from infra.weights.remote.codec import ALIGNMENT, Bytes

T = TypeVar("T")
Kind = Literal["full", "delta"]

PART_BYTES = 2**25
_THREADS = 8

_ID = r"(?P<version>\d+)-(?P<namespace>[0-9a-f]{16})-[0-9a-f]{8}"
_OBJECT_NAME = re.compile(rf"(?P<id>{_ID})\.(?P<kind>full|delta)\.(json|\d+\.zst)")
_RELATIVE_PATH = r"^[\w-][\w.-]*(/[\w-][\w.-]*)*$"


class Part(NamedTuple):
    """A stretch of one file of a publication."""

    file: Annotated[str, Field(pattern=_RELATIVE_PATH)]
    offset: Annotated[int, Field(ge=0)]
    length: Annotated[int, Field(ge=0, le=PART_BYTES)]

    def zeros(self) -> Bytes:
        """Return room for the part's bytes, padded to the length that the codec needs."""
        return np.zeros(-(-self.length // ALIGNMENT) * ALIGNMENT, np.uint8)

    def read(self, folder: Path) -> Bytes:
        """Return the part's bytes. What a damaged folder lacks is read as zeros, and then fails the checksum."""
        data = self.zeros()
        try:
            with (folder / self.file).open("rb") as file:
                file.seek(self.offset)
                file.readinto(data.data[: self.length])
        except FileNotFoundError:
            pass
        return data

    def write(self, folder: Path, data: Bytes) -> None:
        """Write the part into its file, which must exist."""
        with (folder / self.file).open("r+b") as file:
            file.seek(self.offset)
            file.write(data.data[: self.length])


class StoredPart(NamedTuple):
    """A manifest's entry for one part."""

    part: Part
    checksum: str
    """The XXH3-128 hash of the part as the trainer wrote it."""
    size: int
    """The length of the part's object. It is 0 for a part that is the same in the base, which has no object."""


class Manifest(BaseModel):
    """The description of one upload."""

    format: Literal[1] = 1
    id: str = Field(pattern=f"^{_ID}$")
    base: str | None = Field(pattern=f"^{_ID}$")
    """The id of the publication that a delta applies to. A full set has none."""
    parts: list[StoredPart]

    @property
    def kind(self) -> Kind:
        return "delta" if self.base else "full"

    @property
    def size(self) -> int:
        """The bytes of the parts' objects."""
        return sum(stored.size for stored in self.parts)


def namespace_of(publication_id: str) -> str:
    """Return the name of the folder that holds the run's objects. Raises ValueError for another kind of id."""
    if not (match := re.fullmatch(_ID, publication_id)):
        raise ValueError(f"{publication_id!r} is not the id of a publication at a URL")
    return folder_name(match["namespace"])


def version_of(publication_id: str) -> int:
    """Return the policy version at which a publication was made, or -1 for a text that is no publication's id."""
    return int(match["version"]) if (match := re.fullmatch(_ID, publication_id)) else -1


def folder_name(namespace: str) -> str:
    return f"rewardstream-{namespace}"


def manifest_name(publication_id: str, kind: Kind) -> str:
    return f"{namespace_of(publication_id)}/{publication_id}.{kind}.json"


def part_name(publication_id: str, kind: Kind, number: int) -> str:
    return f"{namespace_of(publication_id)}/{publication_id}.{kind}.{number:05d}.zst"


def upload_of(name: str) -> tuple[str, str] | None:
    """Return the publication id and the kind of the upload that an object belongs to, or None if it is not ours."""
    folder, _, file = name.partition("/")
    match = _OBJECT_NAME.fullmatch(file)
    return (match["id"], match["kind"]) if match and folder == folder_name(match["namespace"]) else None


def parts_of(folder: Path) -> Iterator[Part]:
    """Yield the parts of all files in a publication's folder. An empty file has one empty part."""
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        size = path.stat().st_size
        for offset in range(0, max(1, size), PART_BYTES):
            yield Part(path.relative_to(folder).as_posix(), offset, min(PART_BYTES, size - offset))


def in_parallel(function: Callable[..., T], *arguments: Iterable[object]) -> list[T]:
    """Map a function on a few threads, which bounds the parts in memory. After an error, no further call starts."""
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="weights") as threads:
        return list(threads.map(function, *arguments))
