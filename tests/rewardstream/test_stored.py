"""What release 0.1 has stored, in version 1 of the formats, can still be read.

A released folder of `tests/stored` is never rewritten. A new version gets a new folder.
"""

import json
import shutil
from dataclasses import replace

import pytest

from infra.messages.codec import decode, decode_members
from infra.messages.tokens import Tokens
from infra.messages.types import Progress, Prompt, Row, SampleMeta, ScoreMessage, Trajectory
from infra.messages.values import unpack
from infra.settings.load import load_config
from infra.weights.probe import Probe
from producers.data.samples import read_archive, read_samples
from rewardstream import Sample
from tests.support.files import read_jsonl, step_lines
from tests.support.parts import ROOT
from tests.support.run import InProcessRun

STORED = ROOT / "tests/stored/1"


def test_stored_stream_entries_decode():
    entries = unpack((STORED / "entries.msgpack").read_bytes())
    meta = SampleMeta(id="train-3.0", kind="train", group="train-3", number=3, step=2, policy_version=1, round=1)
    row = {
        "prompt": [{"role": "user", "content": "é?"}],
        "ground_truth": 10**30,
        "data_source": "s",
        "extra": {"k": [1]},
    }
    sample = Sample(**row, response="a", evidence={"e": 1}, token_count=1, stop_reason="end", step=2)
    assert decode(Prompt, entries["prompt"]) == Prompt(meta=meta, row=Row(**row))
    trajectory = decode(Trajectory, entries["trajectory"])
    assert replace(trajectory, tokens=b"") == Trajectory(meta=meta, sample=sample)
    tokens = Tokens.unpack(trajectory.tokens)
    assert (tokens.ids.tolist(), tokens.mask.tolist(), tokens.log_probs.tolist()) == (
        [7, 70_000],
        [False, True],
        [-0.5],
    )
    assert decode_members(entries["group"]) == [trajectory]
    assert decode(ScoreMessage, entries["score"]) == ScoreMessage(
        meta=SampleMeta(id="c-0.0", kind="client", reply="c", deadline=5.0), pool="p", pools=2, fingerprint="f",
        status="failed", rewards={"a": 1.0, "b": None}, metrics={"m": 2}, failed=["b"], error="why", traceback="where",
    )  # fmt: skip
    progress = Progress(policy_version=2, weights="000002-ab", admit_until=33, dropped=1, phase="eval")
    assert decode(Progress, entries["progress"]) == progress


def test_a_stored_archive_can_be_read():
    rows = read_jsonl(path := STORED / "out/archive/000001.jsonl")
    assert [
        (origin["id"], origin["before"], sample.response, sample.extra) for origin, sample in read_archive(path)
    ] == [(row["id"], row["score"]["reward"], row["response"], row["extra"]) for row in rows]
    assert [row_id for row_id, _ in read_samples(path)] == [f"train-{n}.{i}" for n in range(2) for i in range(4)]


def test_a_probe_of_version_1_tells_its_weights_from_earlier_ones(tmp_path):
    (tmp_path / "probe.json").write_text('{"ids":[4,5,6],"log_probs":[-1.0,-2.0],"earlier":[[-1.1,-2.1]]}')
    probe = Probe.load(tmp_path)
    assert probe.passages == [[4, 5, 6]] and probe.problem([-1.0, -2.0]) is None
    assert "earlier weights" in probe.problem([-1.1, -2.1])


@pytest.mark.slow
async def test_a_stored_run_resumes_from_its_checkpoint_and_its_journal(tmp_path, redis_server, run_name):
    """The run has a checkpoint of step 2, and died during step 3. Repeating step 3 must give the stored metrics."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run = InProcessRun(tmp_path, None, redis_server, run_name)
    run.config = load_config(tmp_path / "config.yaml", [f"run={run_name}", f"redis.url={redis_server.url}"])
    await run.train()
    assert run.rows_by_step() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    expected = json.loads((STORED / "step-3.json").read_text())
    repeated = step_lines(tmp_path)[2]
    assert expected["grad_norm"] > 0
    assert {key: repeated[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
