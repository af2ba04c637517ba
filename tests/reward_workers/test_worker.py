"""Reward workers as processes on a real Redis, with the faults that streams meet."""

import contextlib
import json
import signal
import time

import psutil
import pytest

from infra.messages.codec import decode, encode
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from infra.streams.keys import Keys
from rewardstream import Sample
from tests.support.files import parse_jsonl, write_code
from tests.support.processes import wait_for

GROUP = "pool:default"
REWARD = """
    import asyncio, os, pathlib, signal, time

    HERE = pathlib.Path(__file__).parent

    async def score(sample):
        with open(HERE / "calls", "a") as calls:
            calls.write(sample.response + "\\n")
        if sample.response == "poison":
            os.kill(os.getppid(), signal.SIGKILL)
        while sample.response == "spin":
            pass
        while (HERE / "hold").exists():
            await asyncio.sleep(0.02)
        return len(sample.response)
"""


class PoolDriver:
    """A test's handle on one pool. It starts workers, pushes trajectories and reads scores."""

    def __init__(self, server, run, commands):
        self.server, self.keys, self.commands, self.sent = server, Keys(run), commands, 0
        self.hold = commands.folder / "hold"
        write_code(commands.folder / "reward.py", REWARD)
        config = {"run": run, "redis": {"url": server.url, "lease": 1}, "rewards": {"length": "reward.py:score"}}
        (commands.folder / "pool.yaml").write_text(json.dumps(config))

    def start(self, *overrides):
        return self.commands.start("reward-worker", "pool.yaml", *overrides)

    def push(self, *responses, kind="train", truth=None, **changes):
        pipeline = self.server.client.pipeline()
        for response in responses:
            meta = SampleMeta(id=str(self.sent), kind=kind)
            fields = encode(Trajectory(meta=meta, sample=Sample(response=response, ground_truth=truth)))
            pipeline.xadd(self.keys.trajectories, fields | {key.encode(): value for key, value in changes.items()})
            self.sent += 1
        pipeline.execute()

    def calls(self):
        path = self.commands.folder / "calls"
        return path.read_text().split() if path.exists() else []

    def is_done(self):
        return self.server.client.xlen(self.keys.scores) >= self.sent

    def scores(self):
        """Wait until every sample has a score, check that none has two, and return the scores in order."""
        wait_for(self.is_done)
        assert self.server.pending(self.keys.trajectories, GROUP) == 0
        scores = [decode(ScoreMessage, fields) for _, fields in self.server.client.xrange(self.keys.scores)]
        assert sorted(int(score.meta.id) for score in scores) == list(range(self.sent))
        return sorted(scores, key=lambda score: int(score.meta.id))

    def rewards(self):
        return [score.reward for score in self.scores()]

    def dead(self):
        return [fields[b"dead_reason"].decode() for _, fields in self.server.client.xrange(self.keys.dead)]


@pytest.fixture
def pool(redis_server, run_name, commands):
    return PoolDriver(redis_server, run_name, commands)


@pytest.mark.slow
def test_work_survives_when_several_workers_are_killed(pool):
    pool.hold.touch()
    pool.push(*("x" * n for n in range(1, 6)))
    for calls in (5, 10):
        worker = pool.start()
        wait_for(lambda calls=calls: len(pool.calls()) == calls)
        worker.kill()
        assert pool.server.pending(pool.keys.trajectories, GROUP) == 5
    pool.hold.unlink()
    pool.start()
    assert pool.rewards() == [1, 2, 3, 4, 5]
    assert pool.dead() == []
    assert len(pool.commands.living()) == 3, "only the last worker, its child and that one's sweeper are left"


@pytest.mark.slow
def test_a_slow_worker_keeps_its_work_beyond_the_lease(pool):
    pool.hold.touch()
    workers = [pool.start("redis.lease=1.5"), pool.start("redis.lease=1.5")]
    wait_for(lambda: all("scoring with" in worker.log.read_text() for worker in workers))
    pool.push("slow")
    time.sleep(4)
    pool.hold.unlink()
    assert pool.rewards() == [4]
    assert pool.calls() == ["slow"]


def test_a_worker_that_wakes_after_its_lease_adds_no_second_score(pool):
    pool.hold.touch()
    pool.push("a", "bb")
    sleeper = pool.start()
    wait_for(lambda: len(pool.calls()) == 2)
    sleeper.send_signal(signal.SIGSTOP)
    pool.hold.unlink()
    pool.start()
    pool.scores()
    sleeper.send_signal(signal.SIGCONT)
    sleeper.terminate()
    assert sleeper.wait() == 0
    assert pool.rewards() == [1, 2]


@pytest.mark.slow
def test_only_the_entry_that_kills_workers_goes_to_dead(pool):
    pool.push("a", "poison", "ccc")
    while not pool.is_done():
        worker = pool.start()
        wait_for(lambda worker=worker: pool.is_done() or worker.poll() is not None)
    assert pool.rewards() == [1, None, 3]
    assert pool.dead() == ["its worker died each of the 3 times that it ran alone"] == [pool.scores()[1].error]
    assert pool.calls().count("poison") == 5

    [listed] = parse_jsonl(pool.commands.run("dead", "list", "pool.yaml").stdout)
    assert (listed["sample"], listed["response"], listed["reason"]) == ("1", "poison", pool.dead()[0])
    for process in pool.commands.living():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    pool.start("rewards.length.use=length")
    assert "no dead entry 1-1" in pool.commands.run("dead", "retry", "pool.yaml", "--id", "1-1", status=2).stderr
    pool.commands.run("dead", "retry", "pool.yaml", "--id", listed["id"])
    wait_for(lambda: pool.server.client.xlen(pool.keys.scores) == 4)
    retried = decode(ScoreMessage, pool.server.client.xrevrange(pool.keys.scores, count=1)[0][1])
    assert (retried.meta.id, retried.status, pool.dead()) == ("1", "scored", [])


def test_a_gathered_group_outlives_its_worker_and_leaves_out_a_failed_sample(pool):
    code = """
        import os, signal

        def size(samples):
            if not os.path.exists("died"):
                os.mkdir("died")
                os.kill(os.getppid(), signal.SIGKILL)
            return [len(samples)] * len(samples)
    """
    write_code(pool.commands.folder / "group.py", code)
    pool.push("a", group=b"g", size=b"3", index=b"2")
    pool.push("b", group=b"g", size=b"3", index=b"0", body=b"rubbish")
    pool.push("c", group=b"g", size=b"3", index=b"1")
    assert pool.start("rewards.length.use=group.py:size").wait() == -9
    pool.start("rewards.length.use=group.py:size")
    assert pool.rewards() == [2, None, 2]
    assert pool.server.client.keys(f"{pool.keys.groups('default')}:*") == []


@pytest.mark.slow
def test_sigterm_ends_a_spinning_reward_and_hands_its_work_back(pool):
    pool.push("spin")
    worker = pool.start("redis.lease=600")
    wait_for(pool.calls)
    worker.terminate()
    assert worker.wait(timeout=5) == 0
    assert pool.commands.living() == []
    pool.start("redis.lease=600", "rewards.length.use=length")
    assert pool.scores()[0].status == "scored"


@pytest.mark.slow
def test_ten_spinning_samples_of_a_hundred_time_out_and_leave_no_process(pool):
    code = """
        import os

        def spin(sample):
            if sample.response == "spin":
                with open("calls", "a") as calls:
                    print(os.getpid(), file=calls)
            while sample.response == "spin":
                pass
            return 1
    """
    write_code(pool.commands.folder / "spin.py", code)
    pool.push(*["spin", *["fine"] * 9] * 10)
    worker = pool.start("rewards.length.use=spin.py:spin", "rewards.length.timeout=0.5", "redis.lease=30")
    outcomes = [(score.reward, score.error) for score in pool.scores()]
    assert outcomes == [(None, "length: timed out after 0.5 s"), *[(1, None)] * 9] * 10
    spinners = set(map(int, pool.calls()))
    assert len(spinners) >= 10
    wait_for(lambda: not spinners & {process.pid for process in pool.commands.living()}, seconds=5)
    worker.terminate()
    assert worker.wait(timeout=5) == 0
    assert pool.commands.living() == []


def test_one_file_scores_training_and_evaluation_that_came_before_any_worker(pool):
    code = """
        import pickle, signal

        def compute_score(data_source, solution_str, ground_truth, extra_info, right):
            assert pickle.loads(pickle.dumps(compute_score)) is compute_score
            signal.alarm(5)
            return right * (int(solution_str) == int(ground_truth))
    """
    write_code(pool.commands.folder / "mine.py", code)
    for kind in ("train", "eval"):
        pool.push("42", "42", "42", "41", "no number", kind=kind, truth="42")
    assert pool.server.client.xinfo_groups(pool.keys.trajectories) == []
    pool.start(*(f"rewards.length.{key}" for key in ("use=mine.py:compute_score", "processes=2", "kwargs.right=1.0")))
    outcomes = [(score.status, score.reward) for score in pool.scores()]
    assert outcomes == [*[("scored", 1.0)] * 3, ("scored", 0.0), ("failed", None)] * 2
    assert pool.scores()[4].error.startswith("length: ValueError")


@pytest.mark.slow
def test_a_pending_entry_that_is_deleted_by_hand_is_reported_and_the_worker_goes_on(pool):
    pool.push("a", "deleted")
    client, stream = pool.server.client, pool.keys.trajectories
    client.xgroup_create(stream, GROUP, "0")
    [[_, [_, (deleted, _)]]] = client.xreadgroup(GROUP, "a worker that died", {stream: ">"})
    client.xdel(stream, deleted)
    worker = pool.start()
    wait_for(lambda: f"entry {deleted.decode()} of {stream} was deleted" in worker.log.read_text())
    pool.push("ccc")
    wait_for(lambda: client.xlen(pool.keys.scores) >= 2 and pool.server.pending(stream, GROUP) == 0)
    assert sorted(pool.calls()) == ["a", "ccc"] and worker.poll() is None
    [listed] = parse_jsonl(pool.commands.run("dead", "list", "pool.yaml").stdout)
    assert listed["reason"] == "it was deleted before it was finished"


def test_a_malformed_entry_goes_to_dead_and_the_worker_goes_on(pool):
    pool.server.client.xadd(pool.keys.trajectories, {"by": "hand"})
    pool.push("a", body=b"\xc1")
    pool.push("a", v=b"3")
    pool.push("late", deadline=b"1")
    pool.push("fine")
    pool.start()
    assert pool.rewards() == [None, None, None, 4]
    for cause, reason in zip(("`v`", "msgpack", "version 3"), pool.dead(), strict=True):
        assert cause in reason
    assert pool.calls() == ["fine"]


@pytest.mark.slow
def test_a_restart_of_redis_is_a_pause(own_redis_server, run_name, commands):
    pool = PoolDriver(own_redis_server, run_name, commands)
    pool.hold.touch()
    pool.push("a", "bb")
    worker = pool.start()
    wait_for(lambda: len(pool.calls()) == 2)
    own_redis_server.__exit__()
    pool.hold.unlink()
    wait_for(lambda: "waiting for Redis" in worker.log.read_text())
    own_redis_server.__enter__()
    pool.push("ccc")
    assert pool.rewards() == [1, 2, 3]
    assert pool.calls() == ["a", "bb", "ccc"]

    own_redis_server.client.flushall()
    pool.sent = 0
    pool.push("dddd")
    assert pool.rewards() == [4]


@pytest.mark.slow
def test_a_worker_that_idles_beyond_its_socket_timeout_stays_quiet_and_ready(redis_server, run_name, commands):
    def seconds_of(stream):
        [(entry_id, _)] = redis_server.client.xrange(stream)
        return int(entry_id.split(b"-")[0]) / 1000

    workers = {}
    for number, query in enumerate(["?socket_timeout=1", ""]):
        pool = PoolDriver(redis_server, f"{run_name}-{number}", commands)
        worker = workers[pool] = pool.start(f"redis.url={redis_server.url}{query}", "redis.lease=600")
        wait_for(lambda worker=worker: "scoring with" in worker.log.read_text())
    logs = [worker.log.read_text() for worker in workers.values()]
    time.sleep(15)
    for pool in workers:
        pool.push("a")
        assert pool.rewards() == [1]
        assert seconds_of(pool.keys.scores) - seconds_of(pool.keys.trajectories) < 1
    assert [worker.log.read_text() for worker in workers.values()] == logs


@pytest.mark.slow
def test_a_worker_that_was_frozen_past_the_time_out_blames_no_sample(pool):
    code = """
        import os, signal, time

        def freeze(sample):
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(0.1)
            return 1
    """
    write_code(pool.commands.folder / "freeze.py", code)
    pool.push("a")
    worker = psutil.Process(pool.start("rewards.length.use=freeze.py:freeze", "rewards.length.timeout=1").pid)
    wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
    time.sleep(2.5)
    worker.resume()
    assert pool.rewards() == [1]
