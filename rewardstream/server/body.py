"""Parses the body of `POST /v1/score`.

The body is read one row at a time, with the parser of JSON files. So a row means here what it means to `score`, an
error can name its row, and a request with too many rows is refused before they are all parsed.
"""

import io
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from infra.errors import InputError
from infra.messages.sample import Sample
from producers.data.json_records import JsonCursor
from producers.data.samples import RowLabel, parse_labelled_sample
from rewardstream.server.refusals import RefusedRequest

_EXAMPLE = '{"samples": [{"response": "4", "ground_truth": "4"}]}'


@dataclass(frozen=True)
class ScoreRequest:
    """What a caller asks for."""

    samples: list[tuple[RowLabel, Sample]]
    rewards: tuple[str, ...]
    """The names of the rewards to run. If it is empty, all rewards run."""


def parse_body(body: bytes, offered: Collection[str], check_count: Callable[[int], None]) -> ScoreRequest:
    """Return the request in a body, or raise RefusedRequest.

    `offered` are the names of the rewards that may be chosen. `check_count` raises if there are too many rows.
    """
    cursor = JsonCursor("the body", io.TextIOWrapper(io.BytesIO(body), encoding="utf-8-sig", newline=""))
    found: dict[str, Any] = {}
    try:
        if not cursor.skip("{"):
            raise InputError(f"the body must be a JSON object, such as {_EXAMPLE}")
        for _ in _items(cursor, "}"):
            if (key := _read_key(cursor)) in found:
                raise InputError(f"the key {key!r} is repeated")
            if key == "samples":
                found[key] = _read_samples(cursor, check_count)
            elif key == "rewards":
                found[key] = _chosen_rewards(cursor.read_value("`rewards`"), offered)
            else:
                raise InputError(f"unknown key {key!r:.80}. The keys are `samples` and `rewards`, as in {_EXAMPLE}")
        if cursor.peek():
            raise cursor.expected("nothing more")
        if "samples" not in found:
            raise InputError(f"the body needs `samples`, as in {_EXAMPLE}")
    except InputError as error:
        raise RefusedRequest(400, str(error)) from None
    except UnicodeDecodeError as error:
        raise RefusedRequest(400, f"the body is not UTF-8 text, near {error.object[error.start :][:20]!r}") from None
    return ScoreRequest(found["samples"], found.get("rewards", ()))


def _items(cursor: JsonCursor, end: str) -> Iterator[None]:
    """Yield once for each item of the array or object that the cursor has entered. The caller reads the item."""
    if cursor.skip(end):
        return
    yield
    while cursor.skip(","):
        yield
    if not cursor.skip(end):
        raise cursor.expected(f"',' or '{end}'")


def _read_key(cursor: JsonCursor) -> str:
    if cursor.peek() != '"':
        raise cursor.expected("a key in double quotes")
    key: str = cursor.read_value("a key")
    if not cursor.skip(":"):
        raise cursor.expected("':'")
    return key


def _read_samples(cursor: JsonCursor, check_count: Callable[[int], None]) -> list[tuple[RowLabel, Sample]]:
    if not cursor.skip("["):
        raise InputError(f"`samples` must be a list of rows, as in {_EXAMPLE}")
    samples = []
    for index, _ in enumerate(_items(cursor, "]")):
        check_count(index + 1)
        place = f"samples[{index}]"
        try:
            if not isinstance(row := cursor.read_value(place), dict):
                raise InputError(f'{place}: expected an object, such as {{"response": "4"}}, not {row!r:.40}')
            samples.append(parse_labelled_sample(index, place, row))
        except InputError as error:
            message = str(error) if str(error).startswith(place) else f"{place}: {error}"
            raise RefusedRequest(400, message, row=index) from None
    return samples


def _chosen_rewards(names: Any, offered: Collection[str]) -> tuple[str, ...]:
    if names is None:
        return ()
    if not offered:
        raise InputError("`rewards`: this server's config has no `rewards` to choose from. Leave the key out")
    choices = ", ".join(map(repr, offered))
    if not isinstance(names, list) or not names:
        raise InputError(f"`rewards` must be a list with at least one of {choices}. Leave it out to run them all")
    for name in names:
        if not isinstance(name, str) or name not in offered:
            raise InputError(f"`rewards`: there is no reward {name!r:.80}. The rewards are {choices}")
    return tuple(dict.fromkeys(names))
