"""Takes the large values out of a row, so that they are sent and stored once for its group, and puts them back.

In the row and in its samples, a short text stands for each such value. This text is the value's *placeholder*:

    <large value 5d41402abc4b2a76b9719d911017c592> def check(candidate): …

A placeholder has a digest of its value and, if the value is text, its beginning. So equal values have one placeholder.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import zstandard

from infra.messages.values import MAX_BYTES, pack, unpack

LARGE_BYTES = 4096
"""A value is large if it has more bytes than this when it is packed."""
FIELDS = ("prompt", "ground_truth", "extra", "messages", "branches")
"""The fields of a row or a sample that can have placeholders."""

_PROMPT_TEXT_CHARACTERS = 512  # In a large prompt, every text of this length is taken out.
_PREVIEW_CHARACTERS = 120
_MOST_KEYS_KEPT = 32
_CONTAINERS = (dict, list)


@dataclass(frozen=True)
class LargeValues:
    """The large values of one row, in the form in which Redis, the journal and the archive store them."""

    packed: bytes = field(repr=False)
    """One Zstandard frame, which holds a msgpack map from each placeholder to its value."""

    @cached_property
    def digest(self) -> str:
        """The name by which entries and archived samples refer to these values."""
        return _digest(self.packed)

    def restore(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of a row or a sample, with each placeholder replaced by its value.

        The results of several calls share their texts, but no list or dictionary, since a reward may change those.
        Raises ValueError if the values are damaged.
        """
        values = self._by_placeholder

        def value_of(text: str) -> Any:
            return _copy(values[text]) if text in values else text

        return {name: _map_texts(value, value_of) if name in FIELDS else value for name, value in fields.items()}

    def with_placeholders(self, value: Any) -> Any:
        """Return a value, such as a conversation that repeats the prompt, with each large text replaced."""
        return _map_texts(value, lambda text: self._placeholder_by_text.get(text, text))

    @cached_property
    def _by_placeholder(self) -> dict[str, Any]:
        try:
            # Placeholders add to the size of a row, but never as much again.
            if not 0 <= zstandard.frame_content_size(self.packed) <= 2 * MAX_BYTES:
                raise ValueError("they are larger than a row can be")
            return dict(unpack(zstandard.decompress(self.packed)))
        except (zstandard.ZstdError, TypeError, ValueError) as error:
            raise ValueError(f"the row's large values cannot be read: {error}") from error

    @cached_property
    def _placeholder_by_text(self) -> dict[str, str]:
        return {value: placeholder for placeholder, value in self._by_placeholder.items() if isinstance(value, str)}


def take_out(row: Mapping[str, Any]) -> tuple[dict[str, Any], LargeValues | None]:
    """Return a row's fields with placeholders in them, and the values that these stand for, or None if it has none."""
    found: dict[str, Any] = {}

    def placeholder(value: Any, packed: bytes) -> str:
        preview = f" {value[:_PREVIEW_CHARACTERS]}…" if isinstance(value, str) else ""
        found[text := f"<large value {_digest(packed)}>{preview}"] = value
        return text

    def shrink(value: Any) -> Any:
        if len(packed := pack(value)) <= LARGE_BYTES:
            return value
        # A few small fields stay beside the large ones. In verl's rows, one of the large ones repeats the ground truth.
        if isinstance(value, dict) and len(value) <= _MOST_KEYS_KEPT and _small_bytes(value) <= LARGE_BYTES:
            return {key: shrink(child) for key, child in value.items()}
        return placeholder(value, packed)

    # A prompt keeps its messages and loses only their texts, which are then also found in each conversation.
    prompt = row["prompt"]
    if len(pack(prompt)) > LARGE_BYTES:
        prompt = _map_texts(prompt, lambda t: placeholder(t, pack(t)) if len(t) >= _PROMPT_TEXT_CHARACTERS else t)
    extra = {name: shrink(value) for name, value in row["extra"].items()}
    small = {**row, "prompt": prompt, "ground_truth": shrink(row["ground_truth"]), "extra": extra}
    return small, LargeValues(zstandard.compress(pack(found), 1)) if found else None


def _small_bytes(values: dict[Any, Any]) -> int:
    """Return the size of the keys, and of the values that are not large."""
    sizes = (len(pack(value)) for value in values.values())
    return len(pack(list(values))) + sum(size for size in sizes if size <= LARGE_BYTES)


def _map_texts(value: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_texts(child, function) for key, child in value.items()}
    return [_map_texts(child, function) for child in value] if isinstance(value, list) else value


def _copy(value: Any) -> Any:
    """Copy the lists and dictionaries of a value. `copy.deepcopy` takes ten times as long on a list of numbers."""
    if isinstance(value, dict):
        return {key: _copy(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_copy(child) if type(child) in _CONTAINERS else child for child in value]
    return value


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
