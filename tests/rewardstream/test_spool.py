"""The copy of a checked file, from which `score` takes its samples."""

import contextlib

import pytest

from rewardstream.scoring import spool
from tests.support.files import write_jsonl

ROWS = [
    {"id": 2**70, "prompt": "q\ud83d", "response": "x" * 300_000, "ground_truth": {"a": [1]}, "other": None},
    {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}], "token_count": "3"},
    {"archive_format": 1, "group": "g", "prompt": "q", "response": "", "stop_reason": "length", "step": 2},
]


@pytest.mark.parametrize("trouble", [None, "too large", "disk full"])
def test_the_second_reading_equals_the_first(tmp_path, monkeypatch, trouble):
    if trouble == "too large":
        monkeypatch.setattr(spool, "_MAX_BYTES", 1000)
    elif trouble == "disk full":
        monkeypatch.setattr(spool.tempfile, "TemporaryFile", lambda **options: open("/dev/full", "r+b", **options))  # noqa: SIM115
    file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with contextlib.closing(spool.SampleSpool(file)) as samples:
        first = list(samples.read())
        if not trouble:
            file.unlink()
        assert len(first) == len(ROWS) and list(samples.read_again()) == first
