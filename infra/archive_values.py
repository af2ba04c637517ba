"""The file in which an archive keeps its rows' large values. For `000007.jsonl`, this is `000007-large.zst`.

The file has one `LargeValues` after another. In the archive, the field `large` of a sample's line says where the
values of its row are. docs/archive.md describes the format.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from infra.errors import InputError
from infra.messages.large_values import LargeValues
from infra.messages.values import MAX_BYTES
from infra.output import atomically


class _Location(BaseModel):
    """The field `large` of a line."""

    model_config = ConfigDict(frozen=True)

    file: Annotated[str, Field(pattern=r"^[^/\x00]+-large\.zst$")]
    """A file in the archive's own folder. A line cannot name any other."""
    start: Annotated[int, Field(ge=0, lt=2**62)]
    bytes: Annotated[NonNegativeInt, Field(le=2 * MAX_BYTES)]
    digest: str


def write_large_values(archive_file: Path, values: Iterable[LargeValues]) -> dict[str, dict[str, Any]]:
    """Write each of the values once, and return the field `large` for each digest. Without values, write no file."""
    path = archive_file.with_name(f"{archive_file.stem}-large.zst")
    locations = {}
    if distinct := {each.digest: each.packed for each in values}:
        with atomically(path) as draft, draft.open("wb") as file:
            for digest, packed in distinct.items():
                locations[digest] = {"file": path.name, "start": file.tell(), "bytes": len(packed), "digest": digest}
                file.write(packed)
    return locations


def with_large_values(line: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a line of an archive or an evaluation with its large values in place of their placeholders.

    `folder` is the folder of the line's file. The line may lack any of its other fields, and a line without `large`
    comes back as it is. Raises InputError if the values cannot be read.
    """
    fields = {name: value for name, value in line.items() if name != "large"}
    if not line.get("large"):
        return fields
    try:
        return _read(folder, _Location.model_validate(line["large"])).restore(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, ['large', *first['loc']]))}: {first['msg']}") from None
    except ValueError as error:
        raise InputError(str(error)) from error


@lru_cache(maxsize=2)  # The lines of a group follow each other.
def _read(folder: Path, location: _Location) -> LargeValues:
    path = folder / location.file
    try:
        with path.open("rb") as file:
            file.seek(location.start)
            values = LargeValues(file.read(location.bytes))
    except OSError as error:
        raise InputError(
            f"the row's large values are in {path}, which cannot be read: {error.strerror}. "
            "Copy or link that file from the folder in which the run wrote this line"
        ) from error
    if values.digest != location.digest:
        raise InputError(f"{path} does not have the row's large values. It is damaged, or from another run")
    return values
