"""How a pool divides its time between clients, teams and a run. The tests compare counts of calls, not times."""

import asyncio

import pytest

from infra.streams.fair_consumer import FairConsumer
from infra.streams.shares import ShareLedger
from producers.clients import connection
from reward_workers import withdrawal, worker
from rewardstream.configs import config_of
from rewardstream.status.snapshot import take_snapshot
from tests.support.processes import eventually
from tests.support.sharing import SharedPool, samples


@pytest.fixture
def shared(redis_server, run_name, tmp_path):
    return SharedPool(redis_server, run_name, tmp_path)


async def test_a_sample_overtakes_a_flood_and_a_large_step(any_server, run_name, tmp_path):
    async with SharedPool(any_server, run_name, tmp_path) as pool:
        pool.push_step(samples("run", 100, 0.1))
        pool.score(pool.client(), samples("flood", 100, 0.1))
        await eventually(lambda: any_server.client.xlen(pool.keys.trajectories) == 200)
        await pool.start_workers(pool.reward("waits", concurrency=1))
        assert await pool.score(pool.client(), samples("single", 1)) == [1]
        await pool.until_called("run", "flood")
        assert len(pool.order()) < 50


@pytest.mark.parametrize(
    ("function", "settings", "size"),
    [
        pytest.param("blocks", {}, 1, marks=pytest.mark.slow),
        pytest.param("for_trl", {}, 4, marks=pytest.mark.slow),
        pytest.param("waits", {"concurrency": 8}, 1, marks=pytest.mark.slow),
        ("compares", {"scope": "group", "concurrency": 2}, 4),
    ],
)
async def test_teams_and_a_run_get_even_parts(shared, function, settings, size):
    seconds = 0.04 if "concurrency" in settings else 0.01
    async with shared as pool:
        for team in ("many", "many", "many", "R&D {one}"):
            pool.score(pool.client(team), samples(team[:4].strip(), 200, seconds, size))
        await eventually(lambda: pool.server.client.xlen(pool.keys.trajectories) == 800)
        pool.push_step(samples("run", 200, seconds, size), size)
        await pool.start_workers(pool.reward(function, **settings))
        await eventually(lambda: len(pool.order()) >= 240)
    first = pool.order()[:240]
    assert all(55 <= first.count(name) <= 105 for name in ("many", "R&D", "run")), pool.calls()


@pytest.mark.slow
async def test_a_client_with_slow_samples_gets_the_same_time_and_so_fewer_scores(shared):
    async with shared as pool:
        pool.score(pool.client(), samples("slow", 100, 0.3))
        quick = pool.score(pool.client(), samples("quick", 100, 0.01))
        await pool.start_workers(pool.reward("blocks"))
        await quick
        assert 1 <= pool.calls()["slow"] <= 25


@pytest.mark.slow
async def test_a_worker_that_has_taken_too_much_gives_it_back(shared, monkeypatch):
    return_to_queues = FairConsumer.return_to_queues

    async def return_slowly(self, ids):
        """The reward's process becomes free while Redis has not answered yet."""
        await return_to_queues(self, ids)
        await asyncio.sleep(0.7)

    monkeypatch.setattr(FairConsumer, "return_to_queues", return_slowly)
    async with shared as pool:
        await pool.start_workers(pool.reward("blocks"))
        await pool.score(flooding := pool.client(), samples("quick", 300))
        flood = pool.score(flooding, samples("flood", 12, 0.3) + samples("rest", 188))
        await pool.until_called("flood")
        assert await pool.score(pool.client(), samples("single", 1)) == [1]
        assert pool.calls()["flood"] < 10
        assert await flood == [1] * 200
        assert (pool.calls()["flood"], pool.calls()["rest"]) == (12, 188), "no sample is scored twice"


async def test_each_of_several_pools_is_fair(shared):
    async with shared as pool:
        rewards = [pool.reward("waits", concurrency=count, pool=f"p{count}") for count in (1, 2)]
        await pool.start_workers(*rewards)
        pool.score(pool.client(), samples("flood", 200, 0.05))
        await pool.until_called("flood")
        assert await pool.score(pool.client(), samples("single", 1)) == [2]
        assert pool.calls()["flood"] < 150


async def test_a_slow_pool_passes_over_the_samples_of_other_pools_in_large_reads(shared, monkeypatch):
    reads, handle = [], worker.RewardWorker._handle_trajectories

    async def note_and_handle(self, entries):
        reads.append(self._pool.name)
        await handle(self, entries)

    monkeypatch.setattr(worker.RewardWorker, "_handle_trajectories", note_and_handle)
    async with shared as pool:
        await pool.start_workers(pool.reward("waits", concurrency=1), pool.reward("waits", pool="quick"))
        scores = pool.client().score(enumerate(samples("a", 500)), chosen=("r1",))
        assert [score.rewards async for _, score in scores] == [{"r1": 1}] * 500
        await pool.until_drained()
    assert reads.count("default") < 20


async def test_a_flood_of_groups_is_held_back_alone(shared, monkeypatch):
    monkeypatch.setattr(worker, "_MAX_WAITING_GROUPS", 20)
    monkeypatch.setattr(worker, "_SHORT_QUEUE", 4)
    async with shared as pool:
        await pool.start_workers(pool.reward("compares", scope="group", concurrency=1))
        pool.score(pool.client(), samples("flood", 400, 0.2, size=2))
        await eventually(lambda: pool.server.client.xlen(pool.keys.groups("default")) > 20)
        assert await pool.score(pool.client(), samples("other", 2, size=2)) == [2, 2]
        assert pool.calls()["flood"] < 60
        assert pool.server.client.xlen(pool.keys.groups("default")) < 40


async def test_slow_samples_at_the_front_do_not_use_up_the_room_of_others(real_server, run_name, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BYTES_IN_REDIS", 50_000)
    monkeypatch.setattr(connection, "_COMPACT_SECONDS", 0)
    async with SharedPool(real_server, run_name, tmp_path) as pool:
        await pool.start_workers(pool.reward("waits"))
        pool.score(pool.client(), samples("slow", 1, 100))
        await pool.until_called("slow")
        client = pool.client()
        for _ in range(40):
            assert await pool.score(client, samples("quick", 2)) == [1, 1]
        assert real_server.client.xlen(pool.keys.trajectories) < 40
        assert await pool.backlog() == 1


async def test_status_and_the_autoscaler_see_the_entries_in_the_queues(shared, run_name):
    async with shared as pool:
        for name in "ab":
            pool.score(pool.client(), samples(name, 50, 100))
        await eventually(lambda: pool.server.client.xlen(pool.keys.trajectories) == 100)
        await pool.start_workers(reward := pool.reward("waits", concurrency=1))
        await eventually(pool.calls)
        [stage] = (await take_snapshot(config_of({"run": run_name, "rewards": {"r": reward}}), pool.broker)).stages
        assert stage.backlog == 100
        assert pool.server.client.llen(pool.keys.queued(pool.keys.trajectories, "pool:default")) in (99, 100)


async def test_a_client_that_is_alone_needs_no_queue(shared, monkeypatch):
    # On a busy machine, the worker would return its surplus, which also makes a queue.
    monkeypatch.setattr(withdrawal, "_SURPLUS_SECONDS", 60)
    async with shared as pool:
        await pool.start_workers(pool.reward("waits", concurrency=8))
        assert await pool.score(pool.client(), samples("alone", 300)) == [1] * 300
        consumers = pool.server.client.xinfo_consumers(pool.keys.trajectories, "pool:default")
        assert not [consumer for consumer in consumers if consumer["name"].startswith(b"queue:")]


def test_a_share_gets_no_credit_for_the_time_in_which_it_was_idle():
    ledger, order = ShareLedger(), []
    for queues in [{b"early": 500}] * 100 + [{b"early": 400, b"late": 400}] * 20:
        [share] = ledger.divide(queues, room=1)
        ledger.settle(share, ledger.charge(share), 1.0)
        order.append(share)
    assert 9 <= order.count(b"late") <= 11
