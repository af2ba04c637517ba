"""Reading Hermes-style calls: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_START = re.compile(rf"{OPEN}\s*")
_END = re.compile(rf"\s*({CLOSE}|\Z)")
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def calls_in(text: str) -> Iterator[Call]:
    """The JSON says where a call ends, so a tag within its strings is text. A call that is only thought is none."""
    place = thought.end() if (thought := _THOUGHT.match(text)) else 0
    while start := _START.search(text, place):
        rest = text[start.end() :]
        try:
            value, length = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError) as error:
            place = start.end()
            yield Call(problem=f"the call is not valid JSON: {error}")
        else:
            place = start.end() + length
            yield _call(value) if _END.match(text, place) else Call(problem=f"{CLOSE} must follow the call's JSON")


def _call(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, arguments)
        case {"name": str(name), **others} if not others:
            return Call(name)
    return Call(problem='a call must look like {"name": "NAME", "arguments": {"PARAMETER": VALUE}}')
