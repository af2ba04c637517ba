"""The index follows whatever happens to a run's folder."""

import json
import shutil

import pytest

from infra.errors import InputError
from infra.output import OutputFolder
from rewardstream.dashboard.index import indexer, segments
from rewardstream.dashboard.index.cache import open_cache
from rewardstream.dashboard.index.causes import cause_of
from rewardstream.dashboard.index.engine import QueryEngine
from rewardstream.dashboard.sources import read_sources
from rewardstream.dashboard.stored import shadow
from rewardstream.dashboard.stored.metrics import MetricsTail
from rewardstream.dashboard.views.conversations import parts_of, show_sample
from rewardstream.dashboard.views.failures import list_failures
from rewardstream.dashboard.views.filters import SampleFilter
from rewardstream.dashboard.views.samples import list_samples
from tests.support.files import write_jsonl
from tests.support.run_folders import RunWriter, scored
from trainer.checkpoints.run_record import delete_results


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_BATCHES", 3)
    monkeypatch.setattr(shadow, "_PART_BYTES", 400)


@pytest.fixture
def run(tmp_path):
    return RunWriter(tmp_path / "out")


@pytest.fixture
def open_index(tmp_path):
    return lambda: indexer.Indexer(
        OutputFolder(tmp_path / "out"), tmp_path / "c", QueryEngine(tmp_path / "c", tmp_path)
    )


def add_steps(run, steps, word="old"):
    for step in steps:
        run.step(step, [[scored(f"train-{step}", 0, 1.0, response=f"{word} {step}")]], lambda sample: 2.0)


def replies(index, **filters):
    index.update()
    return [each["excerpt"] for each in list_samples(index.snapshot, SampleFilter(order="asc", **filters))["samples"]]


def test_a_growing_run_is_indexed_step_by_step_and_replaced_segments_go(run, open_index, tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "_GRACE_SECONDS", -1)
    index = open_index()
    assert replies(index) == []
    for step in range(1, 8):
        add_steps(run, [step])
        assert replies(index, pool="held_out") == [f"old {n}" for n in range(1, step + 1)]
    assert len(list(tmp_path.glob("c/*/samples-*"))) == 4, "steps 1 to 3, 4 to 6, step 7, and the empty segment"


def test_a_second_dashboard_uses_the_first_ones_index_and_neither_writes_to_the_run(run, open_index, tmp_path):
    def files(folder):
        return {path: path.stat().st_mtime_ns for path in (tmp_path / folder).rglob("*") if path.name != "lock"}

    add_steps(run, range(1, 6))
    first, second, stored = open_index(), open_index(), files("out")
    found, indexed = replies(first), files("c")
    assert replies(second) == found and (files("c"), files("out")) == (indexed, stored)
    shutil.rmtree(tmp_path / "c")
    assert replies(second) == replies(first) == found


def test_a_step_that_is_written_again_and_a_fresh_start_replace_the_old_samples(run, open_index):
    add_steps(run, range(1, 5))
    index, metrics = open_index(), MetricsTail(run.output)
    assert len(replies(index)) == (before := metrics.catch_up()).latest["step"] == 4
    run.step(2, [[scored("train-2", 0, 1.0, response="resumed")]])
    assert replies(index) == ["old 1", "resumed", "old 3", "old 4"]
    delete_results(run.output)
    assert replies(index) == []
    add_steps(RunWriter(run.output.root), [1], "new")
    assert replies(index, pool="held_out") == ["new 1"]
    assert (after := metrics.catch_up()).latest["step"] == 1 and after.file != before.file


def test_a_damaged_line_is_reported_with_its_place_and_a_torn_one_waits(run, open_index):
    add_steps(run, [1, 2])
    path = run.output.archive / "000001.jsonl"
    line = path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + line.replace(b"\n", b"\r\n\r\n") + line[:50] + b"\n")
    whole = run.output.shadow.read_bytes()
    run.output.shadow.write_bytes(whole[:-20])
    index = open_index()
    assert replies(index, pool="held_out") == ["old 1"]
    [damaged] = list_failures(index.snapshot)
    assert damaged["example"]["error"].startswith(f"the line at byte {len(line) + 6} of archive/000001.jsonl cannot")
    run.output.shadow.write_bytes(whole)
    assert replies(index, pool="held_out") == ["old 1", "old 2"]


def test_a_rollout_that_failed_under_the_release_is_listed_in_its_group(run, open_index):
    add_steps(run, [1])
    run.output.failures.mkdir()
    write_jsonl(
        run.output.failures / "000001.jsonl", [{"id": "train-1.1", "error": "e", "traceback": "t", "format": 1}]
    )
    (index := open_index()).update()
    shown = show_sample(index.snapshot, "train-1.1", None)
    assert (shown["group"], shown["score"]["error"], shown["traceback"], shown["branches"]) == ("train-1", "e", "t", [])


def test_a_join_with_a_shadow_pool_in_parts_has_every_step(run, open_index, monkeypatch):
    monkeypatch.setattr("rewardstream.dashboard.views.samples._STEPS_IN_A_JOIN", 2)
    add_steps(run, range(1, 6))
    assert replies(index := open_index(), pool="held_out") == [f"old {step}" for step in range(1, 6)]
    assert list_samples(index.snapshot, SampleFilter(pool="held_out"))["count"] == 5


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_folder(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with open_cache() as (cache, _):
        assert cache.is_dir() and "the index lasts only until this command ends" in caplog.text
    assert not cache.exists()


def test_the_engine_loads_no_extension_by_itself(tmp_path):
    sql = "SELECT name FROM duckdb_settings() WHERE value = 'false'"
    switched_off = {row["name"] for row in QueryEngine(tmp_path, tmp_path).rows(sql, {})}
    assert {"autoinstall_known_extensions", "autoload_known_extensions", "enable_external_access"} <= switched_off


def test_runs_of_a_sweep_get_names_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("lr=1/out", "lr=2/out", "other"):
        RunWriter(tmp_path / folder)
    sources = read_sources(tmp_path / "lr=1/out", ["lr=2/out", "other", "./other/"])
    assert [source.name for source in sources] == ["lr=1/out", "lr=2/out", "other"]
    with pytest.raises(InputError, match=r"lr=2 has no run\.json"):
        read_sources(tmp_path / "other", ["lr=2"])


@pytest.mark.parametrize(
    ("errors", "causes"),
    [
        (["a: KeyError: 'x'", 'a: KeyError: "it\'s"', "a: KeyError: 7", "a: KeyError: 'cut o"], 1),
        (["a: can't parse [1, 2.5e-3] at 0x7f3a", "a: can't parse [-4] at 0x7fb0"], 1),
        (["a: no file /tmp/x1/y.py", "a: no file /tmp/zz/y.py"], 1),
        (
            [
                "a: job 3f2a9c1e-77aa-4b1c-9d0e-aa11bb22cc33 is lost",
                "a: job 00aa9c1e-17aa-4b1c-9d0e-ffffbb22cc33 is lost",
            ],
            1,
        ),
        (["a: KeyError: 'x'", "b: KeyError: 'x'", "a: ValueError: 'x'", "a2: KeyError: 'x'"], 4),
        ([f"no response to score: agent '{name}': timed out" for name in ("one", "two")], 2),
        (["judge: HTTP 400", "judge: HTTP 404"], 2),
        (["a: KeyError: 1 (a.py, line 3)", "a: KeyError: 2 (a.py, line 3)", "a: KeyError: 2 (a.py, line 9)"], 2),
        (["it exited:\nline 1\nOSError", "it exited:\nother line\nOSError", "it exited:\nline 1\nKeyError"], 2),
    ],
)
def test_errors_that_differ_only_in_details_have_one_cause(errors, causes):
    assert len(set(map(cause_of, errors))) == causes


@pytest.mark.parametrize(
    ("message", "parts"),
    [
        ({"content": "Maybe.</think>Two."}, [("thought", "Maybe."), ("text", "Two.")]),
        ({"content": "First<think>cut o"}, [("thought", "cut o"), ("text", "First")]),
        (
            {"content": "a<tool_call>b</tool_call><tool_call>c"},
            [("text", "a"), ("call", "b"), ("text", "<tool_call>c")],
        ),
        (
            {"reasoning_content": "Hm.", "tool_calls": [{"function": {"name": "f"}}]},
            [("thought", "Hm."), ("call", json.dumps({"name": "f"}))],
        ),
    ],
)
def test_a_reply_is_divided_into_parts_and_loses_no_text(message, parts):
    assert [(part["kind"], part["text"]) for part in parts_of({"role": "assistant", **message})] == parts
