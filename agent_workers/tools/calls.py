"""Reading Hermes-style calls: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from infra.messages.values import TOO_DEEP, is_too_deep

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_TAG = re.compile(rf"{OPEN}\s*|(</think>)")
_END = re.compile(rf"\s*({CLOSE}|\Z)")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def calls_in(text: str) -> list[Call]:
    """The JSON says where a call ends, so a tag within its strings is text. A call that is only thought is none."""
    calls, place = list[Call](), 0
    while tag := _TAG.search(text, place):
        place = tag.end()
        if tag[1]:
            calls.clear()
            continue
        try:
            value, length = _json_at(text, place)
        except (ValueError, RecursionError) as error:
            calls.append(Call(problem=f"the call is not valid JSON: {error}"))
        else:
            place += length
            calls.append(_call(value) if _END.match(text, place) else Call(problem=f"{CLOSE} must follow the JSON"))
    return calls


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value and its length. Decoding all the rest for each of many tags would take quadratic time.

    JSON cannot go on past a tag unless that is in a string, so only an open string calls for more of the text.
    """
    reach = 0
    while True:
        tag = text.find(OPEN, start + reach)
        part = text[start:] if tag < 0 else text[start : tag + len(OPEN)]
        try:
            return _DECODER.raw_decode(part)
        except json.JSONDecodeError as error:
            if tag < 0 or not error.msg.startswith("Unterminated string"):
                raise
        reach = 2 * len(part)


def _call(value: Any) -> Call:
    if is_too_deep(value):
        return Call(problem=f"the call {TOO_DEEP}")
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # a tool might pass it on to the tokenizer, which takes no such text
        return Call(problem="the call has a \\u escape that is only half of a character")
    match value:
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, arguments)
        case {"name": str(name), **others} if not others:
            return Call(name)
    return Call(problem='a call must look like {"name": "NAME", "arguments": {"PARAMETER": VALUE}}')
