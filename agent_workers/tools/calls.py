"""Reading Hermes-style calls: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_TAG = re.compile(rf"{OPEN}\s*|(</think>)")
_END = re.compile(rf"\s*({CLOSE}|\Z)")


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
            value, length = json.JSONDecoder().raw_decode(text[place:])
        except (ValueError, RecursionError) as error:
            calls.append(Call(problem=f"the call is not valid JSON: {error}"))
        else:
            place += length
            calls.append(_call(value) if _END.match(text, place) else Call(problem=f"{CLOSE} must follow the JSON"))
    return calls


def _call(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, arguments)
        case {"name": str(name), **others} if not others:
            return Call(name)
    return Call(problem='a call must look like {"name": "NAME", "arguments": {"PARAMETER": VALUE}}')
