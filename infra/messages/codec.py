"""Messages as stream entries: short text fields for people, msgpack for the rest."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from infra.messages.sample import essentials
from infra.messages.types import Progress, Prompt, Score, Ticket, Trajectory
from infra.messages.values import MAX_BYTES, TOO_LARGE, pack, unpack

SCHEMA_VERSION = b"1"

Fields = Mapping[bytes, bytes]
Message = Prompt | Trajectory | Score | Progress
M = TypeVar("M", Ticket, Prompt, Trajectory, Score, Progress)

_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (Ticket, Prompt, Trajectory, Score, Progress)
}
_BINARY = (b"body", b"tokens")
_ALWAYS_SHOWN = {"id", "kind", "policy_version"}
_TICKET_DEFAULTS = [(f.name, None if f.name in _ALWAYS_SHOWN else f.default) for f in dataclasses.fields(Ticket)]


class BadEntry(ValueError):
    """An entry that is not a message of this schema version."""


def encode(message: Message) -> dict[bytes, bytes]:
    if isinstance(message, Progress):
        return _text_fields(dataclasses.asdict(message))
    ticket = message.ticket
    text = {name: value for name, default in _TICKET_DEFAULTS if (value := getattr(ticket, name)) != default}
    body: dict[str, Any]
    match message:
        case Prompt():
            body = {"row": dataclasses.asdict(message.row)}
        case Trajectory():
            text.update(status=message.status)
            body = {"sample": essentials(message.sample), "error": message.error}
        case Score():
            text.update(pool=message.pool, fingerprint=message.fingerprint, status=message.status)
            text.update(reward=message.reward)
            body = {name: getattr(message, name) for name in ("rewards", "metrics", "error", "traceback")}
    fields = _text_fields(text)
    fields[b"body"] = pack(body)
    if isinstance(message, Trajectory) and message.tokens:
        fields[b"tokens"] = message.tokens
    return fields


def decode(kind: type[M], fields: Fields) -> M:
    """Raises BadEntry. Unknown fields are ignored, so that later releases can add some."""
    if fields.get(b"v") != SCHEMA_VERSION:
        found = f"schema version {fields[b'v'][:20].decode(errors='replace')}" if b"v" in fields else "no field `v`"
        raise BadEntry(f"the entry has {found}, and this release reads version {SCHEMA_VERSION.decode()}")
    return _validate(kind, fields)


def salvage_ticket(fields: Fields) -> Ticket | None:
    """The ticket of an entry that may be broken otherwise, so that its sample can still be given an outcome."""
    try:
        return _validate(Ticket, fields)
    except BadEntry:
        return None


def _text_fields(values: dict[str, Any]) -> dict[bytes, bytes]:
    return {b"v": SCHEMA_VERSION} | {k.encode(): str(v).encode() for k, v in values.items() if v is not None}


def _validate(kind: type[M], fields: Fields) -> M:
    if any(len(fields.get(name, b"")) > MAX_BYTES for name in _BINARY) and kind is not Ticket:
        raise BadEntry(f"the entry {TOO_LARGE}")
    try:
        values: dict[str, Any] = {k.decode(): v.decode() for k, v in fields.items() if k not in _BINARY}
        if kind not in (Ticket, Progress):
            values = {**unpack(fields[b"body"]), **values, "ticket": values, "tokens": fields.get(b"tokens", b"")}
        message: M = _ADAPTERS[kind].validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadEntry(f"the entry's {'.'.join(map(str, first['loc'])) or 'content'}: {first['msg']}") from error
    except KeyError as error:
        raise BadEntry("the entry has no field `body`") from error
    except (TypeError, ValueError) as error:
        raise BadEntry(f"the entry is not UTF-8 text with a msgpack map as its body: {error!r:.200}") from error
    return message
