"""Reads rows from JSON Lines and from JSON files, without holding a whole file in memory.

Python's `json` parses every row, so both formats give the same values. The streaming parsers on PyPI do not: ijson
refuses NaN, which `json.dump` writes for a gap, and json-stream and python-rapidjson refuse a lone surrogate, which is
what remains of an emoji that was cut in half.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, TOO_DEEP, TOO_LARGE
from producers.data.position import ReadPosition

_WHITESPACE = re.compile(r"\s*")
_LEADING_ZERO = re.compile(r"[\s:,\[]0\d")
_LONGEST_LITERAL = 16  # An upper bound on the length of a literal or an escape, such as `-Infinity`.


def read_json_lines(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield the value on each line that is not blank, with its place."""
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            place = f"{path}, line {number}"
            try:
                yield place, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                column = f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                is_indented_json = line in ("[", "{", "[{")
                advice = (
                    ". A file with one JSON array or indented objects must end in .json" if is_indented_json else ""
                )
                raise InputError(f"{place}{column}{_describe(error)}{advice}") from error


def read_json(path: Path, position: ReadPosition) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. The rows are in an array, or follow each other as `datasets` writes them."""
    with path.open(encoding="utf-8-sig") as file:
        position.follow(file)
        cursor = JsonCursor(str(path), file)
        while cursor.peek():
            if not cursor.skip("["):
                yield cursor.read_row()
            elif not cursor.skip("]"):
                yield cursor.read_row()
                while cursor.skip(","):
                    yield cursor.read_row()
                if not cursor.skip("]"):
                    raise cursor.expected("',' or ']'")


class JsonCursor:
    """A position in a JSON file, with a buffer that reaches further ahead than the largest row that is allowed.

    So `json` always sees a whole row, and memory stays bounded.
    """

    def __init__(self, name: str, file: TextIO) -> None:
        """`name` stands for the file in error messages."""
        self.text = ""
        self.at = 0
        self._name, self._file = name, file
        self._ended = False
        self._rows = 0
        # The lines and columns that have left the buffer, from which an error's place in the file follows.
        self._lines_before = self._columns_before = 0

    def peek(self) -> str:
        """Move past white space, and return the next character, or "" at the end of the file."""
        while True:
            self.at = space.end() if (space := _WHITESPACE.match(self.text, self.at)) else self.at
            if self._ended or len(self.text) - self.at > MAX_BYTES + _LONGEST_LITERAL:
                return self.text[self.at : self.at + 1]
            self._read_more()

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        found = self.peek() == character
        self.at += found
        return found

    def read_row(self) -> tuple[str, Any]:
        """Parse the next value, and return its place and the value."""
        self._rows += 1
        place = f"{self._name}, row {self._rows}"
        return place, self.read_value(place)

    def read_value(self, place: str) -> Any:
        """Parse the next value. `place` names the value in error messages."""
        self.peek()
        start = self.at
        try:
            value, self.at = _DECODER.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            reached = len(self.text) if error.msg.startswith("Unterminated string") else error.pos
            raise InputError(f"{place} {TOO_LARGE}") if reached - start > MAX_BYTES else self.invalid(error) from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}{_describe(error)}") from error
        if self.at - start > MAX_BYTES:
            raise InputError(f"{place} {TOO_LARGE}")
        return value

    def expected(self, what: str) -> InputError:
        """Return the error to raise if `what` does not come next."""
        return self.invalid(json.JSONDecodeError(f"Expecting {what}", self.text, self.at))

    def invalid(self, error: json.JSONDecodeError) -> InputError:
        """Return the error to raise for a syntax error in the buffer, with its line and column in the file."""
        line = self._lines_before + error.lineno
        column = error.colno + (self._columns_before if error.lineno == 1 else 0)
        return InputError(f"{self._name}, line {line}, column {column}{_describe(error)}")

    def _read_more(self) -> None:
        """Drop the text before the position from the buffer, and append more of the file."""
        line_start = self.text.rfind("\n", 0, self.at) + 1
        self._columns_before = self.at - line_start if line_start else self._columns_before + self.at
        self._lines_before += self.text.count("\n", 0, self.at)
        more = self._file.read(MAX_BYTES // 2)
        self.text = self.text[self.at :] + more
        self.at = 0
        self._ended = not more


def _describe(error: Exception) -> str:
    """Return the cause of a parsing error, in words that follow the row's place."""
    if not isinstance(error, json.JSONDecodeError):
        return f" {TOO_DEEP}" if isinstance(error, RecursionError) else f": {error}"
    if _LEADING_ZERO.match(error.doc, error.pos - 2):
        return ': not valid JSON: a number cannot start with 0. Put it in quotes, as in "007"'
    return f": not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r:.80} is repeated")
        values[key] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
