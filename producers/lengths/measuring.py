"""Finds the over-long prompts of an index. Every prompt goes through the chat template, but few need tokenizing."""

import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING

from infra.errors import InputError, RunError
from infra.messages.sample import Chat
from infra.messages.values import unpack
from infra.processes import die_with
from infra.settings.schema import RolloutSettings
from producers.index.row_index import RowIndex
from producers.lengths.token_bound import plain_backend, token_bound

if TYPE_CHECKING:  # A helper process must keep torch out before it imports transformers.
    from infra.models.chat import PromptEncoder

_ROWS_PER_PART = 2048
_ROWS_PER_CALL = 256
_BYTES_PER_CALL = 2**20
_TRIAL_SECONDS = 0.5
SECONDS_PER_HELPER = 8.0
"""The work that makes a helper process worth its start."""


@dataclass(frozen=True)
class LengthLimit:
    """The most tokens that a prompt may have."""

    tokens: float
    reason: str
    is_strict: bool
    """Whether a longer prompt is an error."""


class PromptMeter:
    """A checker of prompts against a limit."""

    def __init__(self, encoder: "PromptEncoder", limit: LengthLimit) -> None:
        self.encoder, self.limit = encoder, limit
        self._bound = token_bound(encoder.tokenizer)
        self._backend = plain_backend(encoder.tokenizer)

    def overlong(self, index: RowIndex, numbers: range) -> list[int]:
        """Return the rows whose prompts are too long. Raises InputError for the first prompt that cannot be used."""
        found = []
        for chunk in _chunks(index, numbers):
            for number, length in zip(chunk, self._lengths(index, chunk), strict=True):
                if length <= self.limit.tokens:
                    continue
                if self.limit.is_strict:
                    limit = f"the limit is {self.limit.tokens} ({self.limit.reason})"
                    raise InputError(f"{index.place(number)}: the prompt has {length} tokens, and {limit}")
                found.append(number)
        return found

    def _lengths(self, index: RowIndex, prompts: dict[int, str | Chat]) -> Iterator[float]:
        """Yield each prompt's number of tokens, or a bound that is within the limit."""
        try:
            lengths = self._quick_lengths(list(prompts.values()))
        except Exception:  # A chat template may raise anything. The plain way finds the prompt, and the cause.
            lengths = None
        yield from lengths or (self._length(index, number, prompt) for number, prompt in prompts.items())

    def _quick_lengths(self, prompts: list[str | Chat]) -> list[float] | None:
        if self._backend is None:
            return [len(ids) for ids in self.encoder.encode(prompts)]
        texts = self.encoder.render(prompts)
        lengths = list(map(self._bound, texts))
        if unsure := [at for at, bound in enumerate(lengths) if bound > self.limit.tokens or bound == math.inf]:
            self.encoder.tokenizer("")  # This applies the settings of transformers, such as no truncation.
            has_no_template = not self.encoder.tokenizer.chat_template
            encodings = self._backend.encode_batch_fast(
                [texts[at] for at in unsure], add_special_tokens=has_no_template
            )
            for at, encoding in zip(unsure, encodings, strict=True):
                lengths[at] = len(encoding)
        return lengths if all(lengths) and all(texts) else None

    def _length(self, index: RowIndex, number: int, prompt: str | Chat) -> int:
        try:
            return len(self.encoder.encode([prompt])[0])
        except Exception as error:
            raise InputError(f"{index.place(number)}: this prompt cannot be given to the model: {error}") from error


def measure(
    meter: PromptMeter, index: RowIndex, rollout: RolloutSettings, processes: int
) -> Iterator[tuple[int, list[int]]]:
    """Go through the index, and yield now and then the number of rows done, with the latest over-long rows.

    If the first rows show that the rest will take long, up to `processes` helpers share it.
    """
    parts = [range(start, min(len(index), start + _ROWS_PER_PART)) for start in range(0, len(index), _ROWS_PER_PART)]
    began = time.monotonic()
    for done, part in enumerate(parts, 1):
        yield part.stop, meter.overlong(index, part)
        seconds, rest = time.monotonic() - began, parts[done:]
        helpers = min(processes, len(rest), int(seconds / done * len(rest) / SECONDS_PER_HELPER))
        if index.path and helpers > 1 and seconds >= min(_TRIAL_SECONDS, SECONDS_PER_HELPER):
            job = _Job(meter.encoder.name, rollout.model_dump_json(), meter.limit, index.path)
            yield from zip((part.stop for part in rest), _in_helpers(job, rest, helpers), strict=True)
            return


@dataclass(frozen=True)
class _Job:
    """What a helper process needs to measure any part of an index."""

    model: str
    rollout: str
    limit: LengthLimit
    index: Path


def _in_helpers(job: _Job, parts: list[range], helpers: int) -> Iterator[list[int]]:
    pool = ProcessPoolExecutor(helpers, get_context("spawn"), _set_up_helper, (os.getpid(),))
    try:
        yield from pool.map(partial(_overlong_in_helper, job), parts)
    except BrokenProcessPool as error:
        raise RunError("a process that measures the prompts has died. The machine may be out of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _set_up_helper(parent: int) -> None:
    die_with(parent)()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.update(TRANSFORMERS_NO_ADVISORY_WARNINGS="1", TOKENIZERS_PARALLELISM="false")


def _overlong_in_helper(job: _Job, part: range) -> list[int]:
    meter, index = _load(job)
    return meter.overlong(index, part)


@cache
def _load(job: _Job) -> tuple[PromptMeter, RowIndex]:
    from infra.models.chat import PromptEncoder

    encoder = PromptEncoder(job.model, RolloutSettings.model_validate_json(job.rollout))
    return PromptMeter(encoder, job.limit), RowIndex.open(job.index, "")


def _chunks(index: RowIndex, numbers: range) -> Iterator[dict[int, str | Chat]]:
    """Yield the prompts by their rows' numbers, a few at a time."""
    chunk: dict[int, str | Chat] = {}
    size = 0
    for number, packed in index.packed_prompts(numbers):
        chunk[number] = unpack(packed)
        size += len(packed)
        if len(chunk) == _ROWS_PER_CALL or size >= _BYTES_PER_CALL or number == numbers[-1]:
            yield chunk
            chunk, size = {}, 0
