"""Reading `shadow.jsonl`, which only grows while a run keeps its id, in parts of a fixed size."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rewardstream.dashboard.stored.batches import FileChanged
from rewardstream.dashboard.stored.samples import Count, StoredScore, lines_with_offsets, parse_json, unreadable_line

_PART_BYTES = 2**22
_CHECKED_BYTES = 4096


class ShadowScore(StoredScore):
    """A line of `shadow.jsonl`."""

    id: str
    step: Count
    pool: str
    real_reward: float | None = None
    traceback: str | None = None


class ShadowPart(NamedTuple):
    """The lines of the file whose last byte is from `start` to before `end`."""

    path: str
    start: int
    end: int
    checksum: int
    """The checksum of the last bytes before `end`, which shows when the file has been rewritten."""

    @property
    def size(self) -> int:
        return self.end - self.start


def list_shadow_parts(path: Path) -> list[ShadowPart]:
    parts = []
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            for start in range(0, size, _PART_BYTES):
                end = min(start + _PART_BYTES, size)
                checked = end - file.seek(max(start, end - _CHECKED_BYTES))
                parts.append(ShadowPart(str(path), start, end, zlib.crc32(file.read(checked))))
    except FileNotFoundError:
        return []
    return parts


def read_shadow_part(part: ShadowPart) -> Iterator[tuple[int, ShadowScore]]:
    """Yield each score with its byte offset. A last line that is still being written is left for the next listing."""
    with open(part.path, "rb") as file:
        before = file.seek(max(0, part.start - _PART_BYTES))
        file.seek(before + file.read(part.start - before).rfind(b"\n") + 1)
        for offset, line in lines_with_offsets(file):
            if offset + len(line) > part.end or not line.endswith(b"\n"):
                return
            yield offset, _parse(line, part.path, offset)


def read_shadow_score(path: Path, offset: int) -> ShadowScore:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return _parse(file.readline(), str(path), offset)
    except FileNotFoundError:
        raise FileChanged(f"{path} has just been removed") from None


def _parse(line: bytes, path: str, offset: int) -> ShadowScore:
    try:
        return ShadowScore.model_validate(parse_json(line))
    except (ValueError, RecursionError) as error:
        return ShadowScore(id="", step=0, pool="", status="unreadable", error=unreadable_line(path, offset, error))
