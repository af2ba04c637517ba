"""Runs on rows with large values. Each value is stored once for its group, reaches every reward, and is deleted."""

import asyncio
import random
import zlib
from dataclasses import replace

import pytest

from infra.archive_values import with_large_values
from infra.errors import InputError, RunError
from infra.messages.codec import dead_letter, decode, encode
from infra.messages.large_values import take_out
from infra.messages.types import Row, SampleMeta, ScoreMessage, Trajectory
from infra.streams.broker import Broker
from infra.streams.large_store import GONE, field_of
from infra.tasks import race
from producers.data.samples import read_archive
from reward_workers.worker import RewardWorker
from rewardstream import Sample
from rewardstream.offline.rescore import rescore
from rewardstream.status.dead import retry_dead
from tests.support.files import read_jsonl, write_code, write_jsonl
from tests.support.processes import eventually
from tests.support.run import InProcessRun
from trainer.batches.groups import ScoredTrajectory
from trainer.checkpoints.journal import Journal
from trainer.lease import TrainerLease
from trainer.reporting.archive import write_archive, write_failures

CHARACTERS = 200_000
CODE = """
    import pathlib, zlib

    BUG = pathlib.Path(__file__).with_name("bug")

    def is_whole(prompt, tests, extra):
        return zlib.crc32(repr([prompt, tests, extra["more"]]).encode()) == extra["checksum"]

    def whole(sample):
        assert not (BUG.exists() and BUG.read_text() == "reward")
        return float(is_whole(sample.messages[0]["content"], sample.ground_truth, sample.extra))

    def all_whole(samples):
        return [float(all(is_whole(each.prompt, each.ground_truth, each.extra) for each in samples))] * len(samples)

    def manager(sample, rewards, weights):
        return sum(rewards.values()) * whole(sample)

    async def agent(chat):
        await chat.generate()
        assert not (BUG.exists() and BUG.read_text() == "agent")
        assert is_whole(chat.messages[0]["content"], chat.ground_truth, chat.extra)
"""


def large_row(number):
    """Return a row whose large value is its ground truth, a part of its ground truth, another column, or its prompt.

    A row with a negative number has none.
    """
    rng = random.Random(number)
    text = rng.randbytes(CHARACTERS // 2).hex()
    large = [
        {"ground_truth": text},
        {"ground_truth": {"fn_name": "f", "inputs": [text[:1000], text[1000:]]}},
        {"more": text},
        {"prompt": text[:1500].translate(dict.fromkeys(b"cdef", "😀" * 3))},
    ]
    row = {"prompt": "a?", "ground_truth": "b", "more": "c"} | (large[number % 4] if number >= 0 else {})
    return row | {"row": number, "checksum": zlib.crc32(repr(list(row.values())).encode())}


def configure(run, rows, *overrides, **sections):
    sections = {"rewards": {"whole": {"use": "large.py:whole", "cache": True}}} | sections
    write_code(run.folder / "large.py", CODE)
    run.configure(rows, "data.shuffle=false", "trainer.groups_per_step=2", *overrides, **sections)


@pytest.fixture
def run(tmp_path, tiny_model, redis_server, run_name):
    return InProcessRun(tmp_path, tiny_model, redis_server, run_name)


@pytest.mark.slow
async def test_each_large_value_is_stored_once_reaches_every_reward_and_is_deleted(
    tmp_path, tiny_model, any_server, run_name
):
    run = InProcessRun(tmp_path, tiny_model, any_server, run_name)
    rows = [large_row(number) for number in (0, 1, 2, -1)]
    rewards = {
        "whole": {"use": "large.py:whole", "cache": True},
        "all": {"use": "large.py:all_whole", "pool": "groups"},
    }
    sections = {"data": {"train": "train.jsonl", "eval": "held_out.jsonl"}, "rewards": rewards}
    write_jsonl(tmp_path / "held_out.jsonl", rows[:2])
    configure(run, rows, "trainer.steps=2", "trainer.eval_samples=2", **sections)
    client, keys, stored = any_server.client, run.keys, []

    async def look_at_redis(step):
        stored.append({field.rsplit(b":", 1)[0] for field in client.hkeys(keys.large_values) if b"eval:2" not in field})
        for stream in (keys.prompts, keys.trajectories, keys.groups("groups")):
            assert all(sum(map(len, fields.values())) < 10_000 for _, fields in client.xrange(stream))

    await run.train(look_at_redis)
    assert stored[0] <= {b"train:0:2"} and not stored[1] and not client.exists(keys.large_values)
    files = [*sorted(tmp_path.glob("out/archive/*.jsonl")), *tmp_path.glob("out/evaluations/*.jsonl")]
    lines = [line for path in files for line in read_jsonl(path)]
    assert [line["score"]["reward"] for line in lines] == [2] * 24
    assert [line["archive_format"] for line in lines[:16:4]] == [2, 2, 2, 1]
    assert lines[4]["ground_truth"]["fn_name"] == "f" and lines[8]["extra"]["row"] == 2
    assert sum(path.stat().st_size for path in tmp_path.glob("out/archive/*")) < 3 * CHARACTERS
    for _, sample in (pair for path in files for pair in read_archive(path)):
        row = rows[sample.extra["row"]]
        assert (sample.ground_truth, sample.extra["more"]) == (row["ground_truth"], row["more"])


@pytest.mark.slow
async def test_a_large_prompt_reaches_agents_managers_the_journal_and_rescore(run, monkeypatch):
    rows = [large_row(0), large_row(3)]
    sections = {"agents": {"a": "large.py:agent"}, "scoring": {"manager": "large.py:manager"}}
    configure(run, rows, "trainer.steps=2", **sections)
    monkeypatch.setattr(Journal, "delete_through", lambda self, step: None)
    await run.train()
    archive = run.folder / "out/archive/000001.jsonl"
    assert [line["score"]["reward"] for line in read_jsonl(archive)] == [1] * 8
    assert rows[1]["prompt"] not in str(read_jsonl(archive))
    *_, (_, sample) = read_archive(archive)
    assert sample.prompt == sample.messages[0]["content"] == rows[1]["prompt"]

    journal, path = Journal(run.config, lambda: None), run.folder / "out/journal/000001.msgpack"
    assert path.stat().st_size < 1.5 * CHARACTERS
    write_archive(again := run.folder / "again.jsonl", 1, journal.read(1).groups)
    assert list(read_archive(again)) == list(read_archive(archive))
    trajectory, score = journal.read(1).groups[1][0]
    failed = replace(trajectory, status="failed"), replace(score, status="failed", reward=None, error="it crashed")
    write_failures(again, 1, [[ScoredTrajectory(*failed)]], is_archived=True)
    whole = with_large_values(read_jsonl(again)[0], run.folder)
    assert whole["messages"] == sample.messages[:1] + trajectory.sample.messages[1:]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="large values are damaged"):
        journal.read(1)

    report = await rescore(run.config, [], print)
    assert (report["compared"], report["mean_after"]) == (16, 1)


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["reward", "agent"])
async def test_a_group_keeps_its_values_until_it_is_scored_or_generated_again(run, broken):
    rows = [large_row(number) for number in (0, 3)]
    configure(run, rows, "trainer.steps=1", agents={"a": "large.py:agent"})
    (bug := run.folder / "bug").write_text(broken)
    with pytest.raises(RunError, match="AssertionError"):
        await run.train()
    assert run.server.client.hlen(run.keys.large_values) == 2
    bug.unlink()
    await run.train()
    assert [line["score"]["reward"] for line in run.archive(1)] == [1] * 8
    assert not run.server.client.exists(run.keys.large_values)


def stored_group(run, number):
    """Put a group's values into Redis, and return the entry of one of its samples."""
    row = large_row(4 * number)
    extra = {name: row[name] for name in ("more", "checksum")}
    small, large = take_out(Row(prompt="a?", ground_truth=row["ground_truth"], extra=extra).fields())
    meta = SampleMeta(id=f"train-{number}.0", kind="train", number=number, large=large.digest)
    run.server.client.hset(run.keys.large_values, field_of(meta), large.packed)
    return encode(Trajectory(meta=meta, sample=Sample(**small)))


async def test_a_shadow_pool_skips_a_group_that_is_done_and_a_real_pool_says_why_it_cannot_score(run):
    rewards = {"whole": "large.py:whole", "late": {"use": "large.py:whole", "pool": "late"}}
    configure(run, [0], rewards=rewards, scoring={"pools": {"late": {"shadow": True}}})
    client, keys = run.server.client, run.keys
    done = stored_group(run, 0)
    client.delete(keys.large_values)
    for entry in (done, stored_group(run, 1)):
        assert entry[b"v"] == b"2", "release 0.1 would score against the placeholder"
        client.xadd(keys.trajectories, entry)
    async with Broker(run.server.url, run.name) as broker:
        workers = [RewardWorker(run.config, pool, broker, run.config.search, inline=True) for pool in run.config.pools]
        await asyncio.gather(*(worker.start() for worker in workers))
        finished = eventually(lambda: client.xlen(keys.scores) == 4)
        await race(finished, *(worker.serve(asyncio.Event()) for worker in workers))
    scores = [decode(ScoreMessage, fields) for _, fields in client.xrange(keys.scores)]
    outcomes = {(score.pool, score.meta.number): (score.status, score.error or score.reward) for score in scores}
    assert outcomes == {
        ("default", 0): ("failed", GONE),
        ("default", 1): ("scored", 1),
        ("late", 0): ("skipped", GONE),
        ("late", 1): ("scored", 1),
    }


async def test_only_the_owner_deletes_values_in_any_order_and_fresh_deletes_all(run):
    client, keys = run.server.client, run.keys
    entries = [stored_group(run, number) for number in range(3)]
    async with Broker(run.server.url, run.name) as broker, TrainerLease(broker) as lease:
        await TrainerLease(broker).discard_large_values(lambda meta: False)
        assert client.hlen(keys.large_values) == 3
        await lease.discard_large_values(lambda meta: meta.number == 1)
        assert [field[:10] for field in client.hkeys(keys.large_values)] == [b"train:0:1:"]

        for entry in entries:
            client.xadd(keys.dead, dead_letter(keys.trajectories, "pool:default", b"1-1", entry, "it killed workers"))
        await retry_dead(broker, [])
        assert [fields for _, fields in client.xrange(keys.trajectories)] == [entries[1]]
        assert client.xlen(keys.dead) == 2

        await lease.empty_redis([])
        assert not client.exists(keys.large_values)
