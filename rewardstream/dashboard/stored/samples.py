"""Reading the samples of a batch, from its archive and its file of failures together."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from infra.archive_values import with_large_values
from infra.errors import InputError
from infra.messages.large_values import FIELDS
from infra.messages.sample import Chat
from rewardstream.dashboard.stored.batches import FileVersion, StoredBatch

CONVERSATION_FIELDS = ("prompt", "messages", "branches")
"""The fields whose large values are enough for a list or a search. The others may hold megabytes of tests."""

Count = Annotated[int, Field(ge=0, lt=2**31)]

# JSON has no NaN or infinity, so these become text.
_DECODER = json.JSONDecoder(parse_constant=str)


class StoredScore(BaseModel):
    """A sample's score. The status "unreadable" stands for a damaged line."""

    status: Literal["scored", "failed", "skipped", "unreadable"]
    reward: float | None = None
    rewards: dict[str, float | None] = Field(default_factory=dict)
    metrics: dict[str, Any] = Field(default_factory=dict)
    error: str | None = None


class StoredSample(BaseModel):
    """A line of an archive or of a file of failures. Release 0.1 kept only the id and error of a failed rollout."""

    archive_format: Literal[1, 2] = 1
    id: str
    group: str
    score: StoredScore
    prompt: str | Chat = ""
    messages: Chat = Field(default_factory=list)
    branches: list[Chat] = Field(default_factory=list)
    starts_in_thought: bool = False
    ground_truth: Any = None
    data_source: str | None = None
    extra: dict[str, Any] = Field(default_factory=dict)
    evidence: dict[str, Any] = Field(default_factory=dict)
    token_count: Count | None = None
    reply_lengths: list[int] | None = None
    turn_rewards: list[float] | None = None
    per_turn: list[float] | None = None
    stop_reason: str | None = None
    policy_version: Count | None = None
    fixed_reward: float | None = None
    dropped: bool = False
    traceback: str | None = None
    warning: str | None = None
    """Why the row's large values are missing, if they are."""

    @property
    def outcome(self) -> str:
        """The score's status, or "crashed" for a sample that got its agent's `on_error` as its reward."""
        return self.score.status if self.fixed_reward is None else "crashed"


class Place(NamedTuple):
    """The byte offsets of a sample's lines in its batch's files. A sample has one of these lines, or both."""

    in_archive: int | None
    in_failures: int | None


def read_batch(batch: StoredBatch) -> Iterator[tuple[Place, StoredSample]]:
    """Yield the archived samples in order, and then the failed samples that the archive lacks."""
    failures = {sample.id: offset for offset, sample in _samples_in(batch.failures)}
    for offset, sample in _samples_in(batch.archive):
        yield Place(offset, failures.pop(sample.id, None)), sample
    if failures:
        yield from ((Place(None, at), sample) for at, sample in _samples_in(batch.failures) if sample.id in failures)


def read_sample(batch: StoredBatch, place: Place, whole_fields: Collection[str] = FIELDS) -> StoredSample:
    """Return one sample with its traceback. Large values are put back into `whole_fields`."""
    found = []
    for file, offset in ((batch.archive, place.in_archive), (batch.failures, place.in_failures)):
        if file and offset is not None:
            with file.open() as opened:
                opened.seek(offset)
                found.append(_parse(opened.readline(), file.path, offset, whole_fields))
    found[0].traceback = found[-1].traceback
    return found[0]


def lines_with_offsets(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is not empty, from the file's current position on."""
    offset = file.tell()
    for line in file:
        if not line.isspace():
            yield offset, line
        offset += len(line)


def parse_json(line: bytes) -> Any:
    return _DECODER.decode(line.decode().removeprefix("\ufeff"))


def unreadable_line(path: str, offset: int, error: Exception) -> str:
    """Return the message for a line that cannot be read."""
    reason = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"the line at byte {offset} of {'/'.join(Path(path).parts[-2:])} cannot be read: {reason}"


def _samples_in(file: FileVersion | None) -> Iterator[tuple[int, StoredSample]]:
    if file:
        with file.open() as opened:
            for offset, line in lines_with_offsets(opened):
                yield offset, _parse(line, file.path, offset, CONVERSATION_FIELDS)


def _parse(line: bytes, path: str, offset: int, whole_fields: Collection[str]) -> StoredSample:
    try:
        values = dict(parse_json(line))
        if "score" not in values:
            values["group"] = str(values.get("id")).rpartition(".")[0]
            values["score"] = {"status": "failed", "error": values.get("error")}
        if "large" in values:
            values |= _large_values(values, Path(path).parent, whole_fields)
        return StoredSample.model_validate(values)
    except (TypeError, ValueError, RecursionError) as error:
        score = StoredScore(status="unreadable", error=unreadable_line(path, offset, error))
        return StoredSample(id=f"{Path(path).parent.name}-byte-{offset}", group="unreadable", score=score)


def _large_values(values: dict[str, Any], folder: Path, fields: Collection[str]) -> dict[str, Any]:
    try:
        return with_large_values({name: values[name] for name in ("large", *fields) if name in values}, folder)
    except InputError as error:
        return {"warning": str(error)}
