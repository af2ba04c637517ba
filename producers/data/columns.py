"""Finds, checks and converts the columns of one raw row."""

import math
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from infra.errors import InputError
from infra.messages.sample import Chat
from infra.messages.values import MAX_CONTENT_BYTES, TOO_DEEP, TOO_LARGE, is_too_deep, pack

_BOOLEAN = TypeAdapter(bool)


def normalized_name(name: str) -> str:
    """Return a column's name without letter case or separators, so that `Ground Truth` matches `ground_truth`."""
    return "".join(name.replace("_", "").replace("-", "").split()).casefold()


_normalized_column = cache(normalized_name)  # Only for the columns that we look for. A row's own names are unbounded.


class RowParser:
    """A parser of one raw row, whose errors name the row's place, such as "train.csv, line 7".

    Each `take` method removes a column from `rest`. The columns that remain reach the rewards as `extra`.
    """

    def __init__(self, place: str, values: dict[str, Any]) -> None:
        self.place = place
        self.rest = dict(values)
        self._names = list(values)
        self._normalized_names: set[str] | None = None
        if is_too_deep(values):
            raise InputError(f"{place} {TOO_DEEP}")

    def take(self, column: str) -> Any:
        """Remove a column and return its value, or None if it has none. NaN counts as None: pandas writes gaps so.

        A dot in the name reaches into a nested column, which stays in `rest`.
        """
        value = self._take(column)
        return None if isinstance(value, float) and math.isnan(value) else value

    def _take(self, column: str) -> Any:
        if column in self.rest:
            return self.rest.pop(column)
        if "." not in column and not self._has(column):
            return None
        if (key := self._key(self.rest, column)) is not None:
            return self.rest.pop(key)
        value: Any = self.rest
        for part in column.split("."):
            if not isinstance(value, dict) or (key := self._key(value, part)) is None:
                return None
            value = value[key]
        return value

    def missing(self, column: str, advice: str) -> InputError:
        """Return the error for a required column that is empty or absent."""
        if self._has(column):
            return self.error(f"the column {column!r} is empty")
        return self.error(f"no column {column!r}. The row has {', '.join(map(repr, self._names)):.300}. {advice}")

    def take_ground_truth(self) -> Any:
        """Take the column `ground_truth`, or else verl's `reward_model.ground_truth`."""
        value = self.take("ground_truth")
        return self.take("reward_model.ground_truth") if value is None else value

    def as_text(self, column: str, value: Any) -> str:
        """Return a value as text. A number is accepted, since it was most likely text before a spreadsheet saw it."""
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise self.error(f"the column {column!r} must be text, not {value!r:.60}")
        return str(value)

    def take_count(self, column: str) -> int | None:
        """Take a column of whole numbers. An empty cell is None."""
        if (value := self.take(column)) in (None, ""):
            return None
        if not (digits := str(value).strip().removesuffix(".0")).isdecimal() or len(digits) > 18:
            raise self.error(f"the column {column!r} must be a whole number, not {value!r:.60}")
        return int(digits)

    def take_flag(self, column: str) -> bool:
        """Take a column of true and false, in any letter case. An empty cell is false."""
        if (value := self.take(column)) is None:
            return False
        try:
            return _BOOLEAN.validate_python((value.strip() if isinstance(value, str) else value) or False)
        except ValidationError:
            raise self.error(f"the column {column!r} must be true or false, not {value!r:.60}") from None

    def as_text_or_chat(self, column: str, value: Any) -> str | Chat:
        return self.as_chat(column, value) if isinstance(value, list) else self.as_text(column, value)

    def as_chat(self, column: str, value: Any) -> Chat:
        """Check that a value is a list of chat messages, and return them without null keys other than `content`."""
        example = '{"role": "user", "content": "…"}'
        if not isinstance(value, list) or not value:
            raise self.error(f"the column {column!r} must be a list of messages, such as [{example}]")
        for number, message in enumerate(value, 1):
            is_message = isinstance(message, dict) and isinstance(message.get("role"), str)
            if not is_message or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
                raise self.error(f"message {number} of {column!r} must look like {example}, not {message!r:.80}")
        # Parquet gives each message the keys of all the others, as nulls, and chat templates ask which keys there are.
        return [{key: item for key, item in each.items() if item is not None or key == "content"} for each in value]

    def check_size(self, values: dict[str, Any]) -> bytes:
        """Return the packed values. Raises InputError if they cannot be packed, or are too large for a stream entry."""
        try:
            packed = pack(values)
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from error
        if len(packed) > MAX_CONTENT_BYTES:
            raise InputError(f"{self.place} {TOO_LARGE}")
        return packed

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")

    def _has(self, column: str) -> bool:
        """Return whether the row came with this column, in any spelling."""
        if self._normalized_names is None:
            self._normalized_names = {normalized_name(name) for name in self._names if isinstance(name, str)}
        return _normalized_column(column) in self._normalized_names

    def _key(self, values: dict[str, Any], column: str) -> str | None:
        """Return the key of `values` that matches a column's name, or None. Two matches are an error."""
        if column in values:
            return column
        wanted = normalized_name(column)
        matches = [key for key in values if isinstance(key, str) and normalized_name(key) == wanted]
        if len(matches) > 1:
            raise self.error(f"both {matches[0]!r} and {matches[1]!r} could be the column {column!r}. Rename one")
        return matches[0] if matches else None
