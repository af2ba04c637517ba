"""Users' values as msgpack, and the limits on them. Nothing is pickled."""

import datetime
import decimal
import threading
import uuid
from typing import Any

import msgpack

MAX_BYTES = 16 * 2**20
MAX_CONTENT_BYTES = MAX_BYTES - 256
"""Of a row or a sample, to which its entry adds a little."""
MAX_DEPTH = 64
TOO_LARGE = f"is larger than the limit of {MAX_BYTES // 2**20} MiB"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"

_CONTAINERS = (dict, list, tuple)
_BIG_INTEGER = 1  # a msgpack extension type: decimal digits


class _Local(threading.local):
    """Making a packer takes longer than packing a sample."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(default=_substitute)


def pack(value: Any) -> bytes:
    try:
        packed: bytes = _LOCAL.packer.pack(value)
    except UnicodeEncodeError:  # half of a surrogate pair. A packer that allows those is slower on all text
        packed = msgpack.packb(value, default=_substitute, unicode_errors="surrogatepass")
    if len(packed) > 2**20:  # its buffer would stay that large
        _LOCAL.packer = msgpack.Packer(default=_substitute)
    return packed


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, **_READING)


def unpacker(**options: Any) -> msgpack.Unpacker:
    """A reader of values that follow each other."""
    return msgpack.Unpacker(**_READING, **options)


def is_too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    """A value that contains itself is. Each container counts once on a level, or it would multiply."""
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
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, str(value).encode())
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent")


def _extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown msgpack extension type {code}")
    return int(data)


_LOCAL = _Local()
_READING: dict[str, Any] = {"ext_hook": _extension, "unicode_errors": "surrogatepass", "strict_map_key": False}
