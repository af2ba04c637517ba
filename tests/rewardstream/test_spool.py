"""The copy of a checked file, from which `score` takes its samples."""

import contextlib
import os
from itertools import chain

import pytest

from infra.errors import InputError
from infra.messages.codec import EncodedSample, encode, encode_submission
from infra.messages.sample import Sample
from infra.messages.types import SampleMeta, Trajectory
from rewardstream.scoring import spool
from tests.support.files import write_jsonl

ROWS = [
    {"id": 2**70, "prompt": "q\ud83d", "response": "x" * 300_000, "ground_truth": {"a": [1]}, "other": None},
    {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}], "token_count": "3"},
    {"archive_format": 1, "group": "g", "prompt": "q", "response": "", "stop_reason": "length", "step": 2},
    {"archive_format": 1, "group": "g", "prompt": "q", "response": "a"},
    {"archive_format": 1, "group": "h", "prompt": "q", "response": "b"},
]


@pytest.mark.parametrize("trouble", [None, "too large", "disk full", "disk full at the end"])
def test_the_second_reading_equals_the_first(tmp_path, monkeypatch, trouble):
    if trouble == "disk full at the end":
        monkeypatch.setattr(spool, "_BUFFER_BYTES", 2**20)
    if trouble == "too large":
        monkeypatch.setattr(spool, "_MAX_BYTES", 1000)
    elif trouble:
        monkeypatch.setattr(spool.tempfile, "TemporaryFile", lambda **options: open("/dev/full", "r+b", **options))  # noqa: SIM115
    file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with contextlib.closing(spool.SampleSpool(file)) as samples:
        first = list(samples.read())
        if not trouble:
            file.unlink()
        again = list(samples.read_again())
    assert [len(group) for group in again] == [1, 1, 2, 1]
    assert list(chain(*again)) == [(label, EncodedSample.of(sample), b"") for label, sample in first]


@pytest.mark.parametrize("chosen", [(), ("a",)])
@pytest.mark.parametrize("tokens", [b"", b"ids"])
@pytest.mark.parametrize("branches", [[], [[{"role": "assistant", "content": text}] for text in "ab"]])
def test_an_encoded_sample_gives_the_same_entry_as_the_sample_itself(chosen, tokens, branches):
    meta, sample = SampleMeta(id="a.0", kind="client", chosen=chosen), Sample(response="b\ud83d", branches=branches)
    expected = encode(Trajectory(meta=meta, sample=sample, tokens=tokens))
    assert encode_submission(meta, EncodedSample.of(sample), tokens) == expected


def test_a_pipe_is_refused_because_it_cannot_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "rows.jsonl")
    with contextlib.closing(spool.SampleSpool(pipe)) as samples, pytest.raises(InputError, match="is a pipe"):
        next(samples.read())
