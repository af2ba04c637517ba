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
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}(?![A-Za-z(])")


def math(sample: Sample) -> float:
    """Reads a boxed answer, else what follows `####`, else the last answer in the text."""
    truths = [
        _truth(format(Decimal(str(t)), "f") if isinstance(t, float) else str(t)) for t in accepted_answers(sample)
    ]
    answer = _final_answer(sample.response) or _parse(sample.response)
    return float(any(verify(truth, answer, timeout_seconds=None) for truth in truths))


@lru_cache(maxsize=1024)
def _truth(text: str) -> list[Any]:
    """A ground truth is a bare answer, or a worked solution that ends in one."""
    if not (truth := _final_answer(text) or _parse_bare(text)):
        raise ValueError(f"the ground truth cannot be read as mathematics: {text!r:.80}")
    return truth


def _final_answer(text: str) -> list[Any]:
    if (boxed := _last_box(text)) is not None:
        return _parse_bare(boxed) or [""]
    if not (marks := list(_MARKED.finditer(text))):
        return []
    line = marks[-1][1]
    # With words in it, the line is a sentence or a Markdown heading, and the answer is somewhere from there on.
    return _parse(text[marks[-1].start(1) :]) if _WORD.search(line) else _parse_bare(line)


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
    answer = answer.strip(" \t\r\n*").removesuffix(".")
    return _parse(rf"\boxed{{{answer}}}") if answer else []


def _parse(text: str) -> list[Any]:
    parsed: list[Any] = parse(text, parsing_timeout=None)
    return parsed
