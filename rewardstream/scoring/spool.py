"""Keeps the samples of a file that `score` has checked, so that scoring them does not parse the file again."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from infra.messages.codec import EncodedSample
from infra.messages.sample import Sample
from infra.messages.values import pack, unpacker
from producers.clients.groups import EncodedGroup, encode_group, split_into_groups
from producers.data.samples import RowLabel, read_labelled_samples

_MAX_BYTES = 2**30
_BUFFER_BYTES = 2**18


class SampleSpool:
    """A reader of a file of samples, which leaves a copy that is ready to send in a temporary file.

    The copy only saves time. If it grows too large, or the disk is full, the second reading uses the file itself.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._copy = tempfile.TemporaryFile(buffering=_BUFFER_BYTES)  # noqa: SIM115
        self._size = 0

    def read(self) -> Iterator[tuple[RowLabel, Sample]]:
        """Yield each row's label and sample from the file."""
        for group in self._groups():
            if not self._copy.closed:
                self._append(pack(encode_group(group)))
            yield from group

    def read_again(self) -> Iterator[EncodedGroup[RowLabel]]:
        """Yield the same rows again as encoded groups, once `read` has reached its end."""
        try:
            self._copy.seek(0)  # This writes the rest of the buffer.
        except (OSError, ValueError):  # The disk is full, or the copy has been given up.
            return map(encode_group, self._groups())
        return (
            [(RowLabel(*label), EncodedSample(*sample), tokens) for label, sample, tokens in group]
            for group in unpacker(file_like=self._copy, read_size=_BUFFER_BYTES, max_buffer_size=_MAX_BYTES)
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._copy.close()

    def _groups(self) -> Iterator[list[tuple[RowLabel, Sample]]]:
        return split_into_groups(read_labelled_samples(self._path), lambda label: label.group)

    def _append(self, packed: bytes) -> None:
        """Add a group to the copy, or give the copy up."""
        self._size += len(packed)
        with contextlib.suppress(OSError):
            if self._size <= _MAX_BYTES:
                self._copy.write(packed)
                return
        self.close()
