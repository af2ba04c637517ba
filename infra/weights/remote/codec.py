"""Lossless compression of one part of a file, by itself or as its difference from an earlier version of the part.

A training step changes few bf16 values, and most of those by one unit in the last place. So a part is read as 16-bit
words, and the earlier version's words are subtracted. The first byte of the result says how it is stored.
"""

import enum

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

ALIGNMENT = 4
"""A part's length must be a multiple of this, so that it holds whole fp32 values."""

_MOST_CHANGED_IF_SPARSE = 1 / 4
_WORD, _GAP = np.dtype("<u2"), np.dtype("<u4")


class _Form(enum.IntEnum):
    """The ways to store a part."""

    WHOLE = 0
    """The bytes themselves."""
    DENSE = 1
    """The difference of every word."""
    SPARSE = 2
    """The distances between the words that have changed, and then the differences of those words."""


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def encode(part: Bytes, base: Bytes | None) -> bytes:
    """Compress a part. With `base`, an earlier version of the same length, only the difference is stored."""
    if base is None:
        return _compress(_Form.WHOLE, _planes(part, ALIGNMENT))
    new, old = part.view(_WORD), base.view(_WORD)
    changed = new != old
    if np.count_nonzero(changed) > _MOST_CHANGED_IF_SPARSE * len(new):
        return _compress(_Form.DENSE, _planes(_zigzag(new - old).view(np.uint8), ALIGNMENT))
    places = np.flatnonzero(changed)
    gaps, differences = np.diff(places, prepend=0).astype(_GAP), _zigzag(new[places] - old[places])
    planes = _planes(gaps.view(np.uint8), _GAP.itemsize) + _planes(differences.view(np.uint8), _WORD.itemsize)
    return _compress(_Form.SPARSE, planes)


def apply(encoded: bytes, part: Bytes) -> None:
    """Turn `part`, which holds the base if `encoded` has one, into the encoded part.

    Raises ValueError if `encoded` cannot be decoded. Other damage shows only in the result's checksum.
    """
    try:
        form, words = _Form(encoded[0]), part.view(_WORD)
        with zstandard.ZstdDecompressor().stream_reader(memoryview(encoded)[1:]) as reader:
            data = np.frombuffer(reader.read(len(part)), np.uint8)  # No form is longer than its part.
        if form is _Form.WHOLE:
            _interleave(data, ALIGNMENT, part)
        elif form is _Form.DENSE:
            words += _unzigzag(_interleave(data, ALIGNMENT, np.empty_like(part)).view(_WORD))
        else:
            gaps, differences = np.split(data, [len(data) // (_GAP.itemsize + _WORD.itemsize) * _GAP.itemsize])
            places = _interleave(gaps, _GAP.itemsize, np.empty_like(gaps)).view(_GAP).cumsum(dtype=np.int64)
            words[places] += _unzigzag(_interleave(differences, _WORD.itemsize, np.empty_like(differences)).view(_WORD))
    except (IndexError, zstandard.ZstdError) as error:
        raise ValueError(str(error)) from error


def _compress(form: _Form, planes: list[Bytes]) -> bytes:
    """Each plane starts a new block, which gets its own entropy code. Searching for repeats gains little on weights."""
    parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    pieces = [bytes([form])]
    for plane in planes:
        pieces += [stream.compress(np.ascontiguousarray(plane).data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, stream.flush()])


def _planes(data: Bytes, width: int) -> list[Bytes]:
    """Return the first bytes of all values, then their second bytes, and so on. Like bytes compress better together."""
    return [data[place::width] for place in range(width)]


def _interleave(planes: Bytes, width: int, result: Bytes) -> Bytes:
    """Undo `_planes`, into `result`."""
    for place, plane in enumerate(planes.reshape(width, len(result) // width)):
        result[place::width] = plane
    return result


def _zigzag(differences: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Map 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., so that a small difference of either sign has 0 as its high byte."""
    return ((differences << 1) ^ -(differences >> 15)).view(np.uint16)


def _unzigzag(codes: NDArray[np.uint16]) -> NDArray[np.uint16]:
    return ((codes >> 1) ^ -(codes & 1)).view(np.uint16)
