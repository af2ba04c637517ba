"""Keeps the samples of a file that `score` has checked, so that scoring them does not parse the file again."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from infra.messages.sample import Sample, sample_kwargs
from infra.messages.values import pack, unpacker
from producers.data.samples import RowLabel, read_labelled_samples

_MAX_BYTES = 2**30


class SampleSpool:
    """A reader of a file of samples, which leaves a packed copy in a temporary file for a second reading.

    The copy only saves time. If it grows too large, or the disk is full, the second reading uses the file itself.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def read(self) -> Iterator[tuple[RowLabel, Sample]]:
        """Yield each row's label and sample from the file."""
        size = 0
        for label, sample in read_labelled_samples(self._path):
            if not self._copy.closed:
                packed, written = pack([label, sample_kwargs(sample)]), 0
                size += len(packed)
                with contextlib.suppress(OSError):
                    written = self._copy.write(packed)
                if written < len(packed) or size > _MAX_BYTES:
                    self.close()
            yield label, sample

    def read_again(self) -> Iterator[tuple[RowLabel, Sample]]:
        """Yield the same rows again, once `read` has reached its end."""
        if self._copy.closed:
            return read_labelled_samples(self._path)
        self._copy.seek(0)
        rows = unpacker(file_like=self._copy, read_size=2**18)
        return ((RowLabel(*label), Sample(**values)) for label, values in rows)

    def close(self) -> None:
        self._copy.close()
