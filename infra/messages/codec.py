"""Encodes messages as stream entries, and decodes them.

An entry has short text fields that people can read with redis-cli. The rest of the message is msgpack, in the field
`body`. docs/protocol.md lists the fields.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from infra.messages.sample import Sample, sample_kwargs
from infra.messages.types import Progress, Prompt, SampleMeta, ScoreMessage, Trajectory
from infra.messages.values import MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LARGE, is_too_deep, pack, unpack, unpacker

SCHEMA_VERSIONS = (b"1", b"2")
"""An entry has version 2 only if release 0.1, which reads version 1, would misread it."""

Fields = Mapping[bytes, bytes]
"""The field names and values of one stream entry."""
Message = Prompt | Trajectory | ScoreMessage | Progress
M = TypeVar("M", SampleMeta, Prompt, Trajectory, ScoreMessage, Progress)

_VALIDATORS: dict[type, Callable[[Any], Any]] = {
    kind: TypeAdapter(kind).validator.validate_python
    for kind in (SampleMeta, Prompt, Trajectory, ScoreMessage, Progress)
}
_BINARY_FIELDS = frozenset({b"body", b"tokens", b"members"})
_BODY_DEPTH = MAX_DEPTH + 4  # A body wraps a row in a few more levels.
_MAX_DEAD_FIELDS = 1000  # Lua passes only a few thousand arguments to a command. A valid entry has under 100 fields.
# In the body of a trajectory without an error, these bytes come before the packed sample, and nothing follows it.
_BEFORE_SAMPLE = pack({"error": None, "traceback": None, "sample": None}).removesuffix(pack(None))
_ALWAYS_WRITTEN = {"id", "kind", "policy_version"}
_META_DEFAULTS = [(f.name, None if f.name in _ALWAYS_WRITTEN else f.default) for f in dataclasses.fields(SampleMeta)]


class BadEntry(ValueError):
    """A stream entry that cannot be decoded: it is damaged, too large, or of another schema version."""


class EncodedSample(NamedTuple):
    """A sample in the form in which an entry's body holds it."""

    content: bytes
    has_branches: bool

    @classmethod
    def of(cls, sample: Sample) -> "EncodedSample":
        return cls(pack(sample_kwargs(sample)), len(sample.branches) > 1)


def encode_submission(meta: SampleMeta, sample: EncodedSample, tokens: bytes = b"") -> dict[bytes, bytes]:
    """Return what `encode` returns for the trajectory that a client submits, without packing its sample again."""
    text = _meta_values(meta)
    text["status"] = "generated"
    if sample.has_branches or meta.chosen or meta.large:
        text["v"] = 2
    fields = _text_fields(text)
    fields[b"body"] = _BEFORE_SAMPLE + sample.content
    if tokens:
        fields[b"tokens"] = tokens
    return fields


def encode(message: Message) -> dict[bytes, bytes]:
    if isinstance(message, Progress):
        if message.stragglers:
            return _text_fields(
                dataclasses.asdict(message) | {"v": 2, "stragglers": " ".join(map(str, message.stragglers))}
            )
        return _text_fields(dataclasses.asdict(message) | {"stragglers": None, "used_until": None})
    text = _meta_values(message.meta)
    if message.meta.large and not isinstance(message, ScoreMessage):
        text.update(v=2)
    body: dict[str, Any]
    match message:
        case Prompt():
            body = {"row": message.row.fields()}
        case Trajectory():
            text.update(status=message.status)
            body = {"error": message.error, "traceback": message.traceback, "sample": sample_kwargs(message.sample)}
            if len(message.sample.branches) > 1 or message.fixed_reward is not None or message.meta.chosen:
                text.update(v=2, fixed_reward=message.fixed_reward)
        case ScoreMessage():
            text.update(pool=message.pool, fingerprint=message.fingerprint, status=message.status)
            text.update(reward=message.reward, pools=None if message.pools == 1 else message.pools)
            body = {name: getattr(message, name) for name in ("rewards", "metrics", "error", "traceback")}
            body |= {"failed": message.failed} if message.failed else {}
            if message.parts:
                text.update(v=2)
                body["parts"] = dataclasses.asdict(message.parts)
    fields = _text_fields(text)
    fields[b"body"] = pack(body)
    if isinstance(message, Trajectory) and message.tokens:
        fields[b"tokens"] = message.tokens
    return fields


def decode(kind: type[M], fields: Fields) -> M:
    """Return the message of type `kind` that an entry holds, or raise BadEntry.

    Unknown fields are ignored, so that later releases can add fields.
    """
    if fields.get(b"v") not in SCHEMA_VERSIONS:
        found = f"schema version {fields[b'v'][:20].decode(errors='replace')}" if b"v" in fields else "no field `v`"
        raise BadEntry(f"the entry has {found}, and this release reads versions 1 and 2")
    return _validate(kind, fields)


def salvage_meta(fields: Fields) -> SampleMeta | None:
    """Return the sample metadata of a bad entry if it is readable, so that the sample can still be marked as failed."""
    try:
        return _validate(SampleMeta, fields)
    except BadEntry:
        return None


def dead_letter(stream: str, group: str, entry_id: bytes, fields: Fields, reason: str) -> dict[bytes, bytes]:
    """Return the fields under which an entry is stored in the stream `dead`: its own, its origin and the reason."""
    origin = {
        b"dead_reason": reason.encode(errors="backslashreplace"),
        b"dead_stream": stream.encode(),
        b"dead_group": group.encode(),
        b"dead_entry": entry_id,
    }
    # The origin comes first, and wins over fields of the same name.
    return {**origin, **dict(islice(fields.items(), _MAX_DEAD_FIELDS)), **origin}


def encode_member(group: SampleMeta, trajectory: Trajectory) -> dict[bytes, bytes]:
    """Encode a trajectory as one member of the entry that will hold its whole group. See `GroupMember`."""
    return _text_fields(_meta_values(group)) | {b"members": pack(encode(trajectory))}


def decode_members(fields: Fields) -> list[Trajectory]:
    """Return the trajectories of an entry that holds a whole group, or raise BadEntry."""
    size = decode(SampleMeta, fields).size
    try:
        members = unpacker(max_buffer_size=len(fields[b"members"]) + 1)
        members.feed(fields[b"members"])
        trajectories = [decode(Trajectory, member) for member in members]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadEntry(f"the group's members cannot be read: {error!r:.200}") from error
    if [trajectory.meta.index for trajectory in trajectories] != list(range(size)):
        raise BadEntry(f"the group does not have its {size} members")
    return trajectories


def _meta_values(meta: SampleMeta) -> dict[str, Any]:
    """Return the fields of the metadata that differ from their defaults or are always written."""
    values = {name: value for name, default in _META_DEFAULTS if (value := getattr(meta, name)) != default}
    if meta.chosen:
        values["chosen"] = json.dumps(meta.chosen)
    return values


def _text_fields(values: dict[str, Any]) -> dict[bytes, bytes]:
    return {b"v": b"1"} | {k.encode(): str(v).encode() for k, v in values.items() if v is not None}


def _validate(kind: type[M], fields: Fields) -> M:
    body, tokens = fields.get(b"body", b""), fields.get(b"tokens", b"")
    if max(len(body), len(tokens), len(fields.get(b"members", b""))) > MAX_BYTES and kind is not SampleMeta:
        raise BadEntry(f"the entry {TOO_LARGE}")
    try:
        values: dict[str, Any] = {k.decode(): v.decode() for k, v in fields.items() if k not in _BINARY_FIELDS}
        if kind is not SampleMeta and kind is not Progress:
            if is_too_deep(content := unpack(fields[b"body"]), _BODY_DEPTH):
                raise BadEntry(f"the entry {TOO_DEEP}")
            values = {**content, **values, "meta": values, "tokens": tokens, "large_values": None}
        message: M = _VALIDATORS[kind](values)
        meta = getattr(message, "meta", message)
        if isinstance(meta, SampleMeta) and meta.index >= meta.size:
            raise BadEntry(f"the entry's index is {meta.index}, and its group's size is {meta.size}")
    except BadEntry:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise BadEntry(f"the entry's {'.'.join(map(str, first['loc'])) or 'content'}: {first['msg']}") from error
    except KeyError as error:
        raise BadEntry("the entry has no field `body`") from error
    except (TypeError, ValueError) as error:
        raise BadEntry(f"the entry is not UTF-8 text with a msgpack map as its body: {error!r:.200}") from error
    return message
