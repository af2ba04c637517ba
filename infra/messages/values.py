"""Encodes users' values as msgpack, and defines the limits on their size and depth. Nothing is pickled."""

import threading
from typing import Any

import msgpack

from infra.messages.substitutes import plain_substitute

MAX_BYTES = 16 * 2**20
MAX_CONTENT_BYTES = MAX_BYTES - 256
"""The limit on a packed row or sample. It leaves room for what an entry adds around the content."""
MAX_DEPTH = 64
TOO_LARGE = f"is larger than the limit of {MAX_BYTES // 2**20} MiB"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"

_CONTAINERS = (dict, list, tuple)
_BIG_INTEGER = 1  # The msgpack extension type of an integer beyond 64 bits, which is written in decimal digits.


class _ThreadPacker(threading.local):
    """A reusable packer for each thread. Creating a packer takes longer than packing a sample."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(default=_substitute)


def pack(value: Any) -> bytes:
    """Encode a value as msgpack. Arrays become lists, and dates, decimals and UUIDs become text.

    Raises TypeError for a value of any other type that msgpack does not know.
    """
    try:
        packed: bytes = _THREAD_PACKER.packer.pack(value)
    except UnicodeEncodeError:  # The text has a lone surrogate. Always allowing those would slow all text.
        packed = msgpack.packb(value, default=_substitute, unicode_errors="surrogatepass")
    if len(packed) > 2**20:  # The packer's buffer never shrinks, so a large one is dropped.
        _THREAD_PACKER.packer = msgpack.Packer(default=_substitute)
    return packed


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, **_UNPACK_OPTIONS)


def unpacker(**options: Any) -> msgpack.Unpacker:
    """Return a reader for several packed values that follow each other."""
    return msgpack.Unpacker(**_UNPACK_OPTIONS, **options)


def is_too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    """Whether a value is nested deeper than `limit` levels. A value that contains itself is too deep."""
    # A level holds each container once, by its id. Otherwise shared containers would multiply from level to level.
    level = {0: value} if isinstance(value, _CONTAINERS) else {}
    for _ in range(limit):
        if not level:
            return False
        level = {
            id(child): child
            for item in level.values()
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, _CONTAINERS)
        }
    return bool(level)


def _substitute(value: Any) -> Any:
    """Return what to pack in place of a value that msgpack cannot encode."""
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, str(value).encode())
    return plain_substitute(value)


def _read_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown msgpack extension type {code}")
    return int(data)


_THREAD_PACKER = _ThreadPacker()
_UNPACK_OPTIONS: dict[str, Any] = {
    "ext_hook": _read_extension,
    "unicode_errors": "surrogatepass",
    "strict_map_key": False,
}
