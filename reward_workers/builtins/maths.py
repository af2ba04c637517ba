"""Whether a response's final answer equals the ground truth, by math-verify."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from infra.messages.sample import Sample
from reward_workers.builtins.text import accepted_answers

# math-verify's own time limits turn into "wrong". They are off, and so is its warning about that:
# the reward's time-out applies, and makes the sample `failed`.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKED = re.compile(r"(?<!#)####(?!#)\s*([^\n]*)")
_NUMBERED_HEADING = re.compile(r"\**(step |part |case )?\d+[.:)]\** +\S", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}(?![A-Za-z(])")
_TEXT_COMMAND = re.compile(r"\\text(?:rm|bf)?\{([^{}]*)\}")


def math(sample: Sample) -> float:
    """Reads a boxed answer, else what follows `####`, else the last answer in the text."""
    texts = [format(Decimal(str(t)), "f") if isinstance(t, float) else str(t) for t in accepted_answers(sample)]
    truths = [_truth(text) for text in texts]
    answer = _final_answer(sample.response) or _parse(sample.response)
    return float(any(verify(truth, answer, timeout_seconds=None) for truth in truths))


@lru_cache(maxsize=1024)
def _truth(text: str) -> list[Any]:
    """A ground truth is a bare answer, or a worked solution that ends in one."""
    return _final_answer(text) or _parse_bare(text)


def _final_answer(text: str) -> list[Any]:
    if (boxed := _last_box(text)) is not None:
        return _parse_bare(boxed) or [""]
    line = ["", *_MARKED.findall(text)][-1]
    if _NUMBERED_HEADING.match(line):  # `####` is Markdown too
        return []
    return _parse(line) if _WORD.search(line) else _parse_bare(line)


def _last_box(text: str) -> str | None:
    """What the last box holds, unless the text was cut off within it."""
    openings = [match.end() for match in _BOX.finditer(text)]
    depth = 1
    for brace in _BRACE.finditer(text, openings[-1]) if openings else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[openings[-1] : brace.start()]
    return None


def _parse_bare(answer: str) -> list[Any]:
    """The answer as math-verify reads it, and as it is printed: `\\text{4 p.m.}` is `4 \\text{ p.m.}`."""
    if not (answer := answer.strip(" \t\r\n*")):
        return []
    printed = " ".join(_TEXT_COMMAND.sub(r"\1", answer).split())
    return [*_parse(rf"\boxed{{{answer.removesuffix('.')}}}"), printed]


def _parse(text: str) -> list[Any]:
    parsed: list[Any] = parse(text, parsing_timeout=None)
    return parsed
