"""What becomes of a client's samples when it is closed, killed or frozen, and when one of its calls is cancelled."""

import asyncio
import signal
import sys

import pytest

from producers.clients import connection
from rewardstream import Client
from tests.support.processes import Commands, eventually
from tests.support.sharing import SharedPool, samples

PROGRAM = """
import sys
from producers.clients import connection
from rewardstream import Client, Sample

connection.LEASE_SECONDS, connection._CHECK_SECONDS = 1.0, 0.2
batch = [Sample(prompt=str(n // 2), response="program 0.1") for n in range(40)]
print(sum(score.reward for score in Client.connect(*sys.argv[1:]).score(batch)))
"""


@pytest.fixture
def shared(redis_server, run_name, tmp_path):
    return SharedPool(redis_server, run_name, tmp_path)


async def test_closing_a_client_cancels_its_queue_and_its_async_calls(any_server, run_name, tmp_path):
    async with SharedPool(any_server, run_name, tmp_path) as pool:
        await pool.start_workers(pool.reward("waits", concurrency=2))
        pool.score(closing := pool.client(), samples("closing", 100, 1000))
        await pool.until_called("closing")
        closing.serving.cancel()
        await closing.close()
        await pool.until_drained()
        assert await pool.score(pool.client(), samples("next", 1)) == [1]
        assert pool.calls()["closing"] <= 6
        assert not any_server.client.exists(pool.keys.dead, pool.keys.reply(closing._connection.client))


async def test_a_cancelled_call_cancels_only_its_own_samples(any_server, run_name, tmp_path):
    async with SharedPool(any_server, run_name, tmp_path) as pool:
        client = pool.client("team")
        before, cancelled, after = (pool.score(client, samples(*each)) for each in [("a", 3), ("b", 9, 99), ("c", 3)])
        await eventually(lambda: any_server.client.xlen(pool.keys.trajectories) == 15)
        cancelled.cancel()
        await eventually(lambda: any_server.client.exists(client._connection._cancellations))
        await pool.start_workers(pool.reward("waits", concurrency=1))
        assert await before + await after == [1] * 6
        await pool.until_drained()
        assert pool.calls()["b"] <= 3, "only those that were read together with a wanted sample"


async def test_the_record_of_cancelled_calls_does_not_grow(shared):
    async with shared as pool:
        client = pool.client()
        for count in range(1, 21):
            call = pool.score(client, samples("a", 5))
            await eventually(lambda count=count: pool.server.client.xlen(pool.keys.trajectories) == 5 * count)
            call.cancel()
        await eventually(lambda: pool.server.client.zscore(client._connection._cancellations, "below") == 100)
        assert pool.server.client.zcard(client._connection._cancellations) == 1


async def test_cancelled_groups_leave_nothing_in_redis(shared):
    async with shared as pool:
        await pool.start_workers(pool.reward("compares", scope="group", concurrency=1))
        call = pool.score(pool.client(), samples("a", 90, 1000, size=3))
        await pool.until_called("a")
        call.cancel()
        await pool.until_drained()
        await pool.until_drained()  # A group may have moved from one stream to the other between two readings.
        assert pool.calls()["a"] <= 9
        assert not pool.server.client.exists(pool.keys.parts(pool.keys.groups("default")))


async def test_cancelled_samples_free_their_room_in_redis(shared, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BYTES_IN_REDIS", 10_000)
    async with shared as pool:
        await pool.start_workers(pool.reward("waits", concurrency=1))
        client = pool.client()
        for name in "abc":
            call = pool.score(client, samples(name, 200, 1000))
            await pool.until_called(name)
            call.cancel()


@pytest.mark.slow
async def test_the_calls_that_wait_in_a_rewards_process_are_cancelled_too(shared, run_name):
    async with shared as pool:
        await pool.start_workers(pool.reward("blocks"))
        with Client.connect(pool.server.url, run_name) as client:
            await client.ascore(samples("quick", 300))
            call = pool.task(client.ascore(samples("slow", 500, 0.5)))
            await pool.until_called("slow")
            call.cancel()
            await pool.until_drained()
            assert [score.reward for score in await client.ascore(samples("next", 1))] == [1]
        assert pool.calls()["slow"] <= 6


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_silent_client_is_cancelled_and_loses_nothing_if_it_comes_back(shared, run_name, tmp_path, fault):
    with Commands(tmp_path, sys.executable) as python:
        async with shared as pool:
            await pool.start_workers(pool.reward("compares", scope="group", concurrency=1))
            pool.score(pool.client(), samples("other", 2, 1.5, size=2))
            await pool.until_called("other")
            program = python.start("-c", PROGRAM, pool.server.url, run_name)
            await pool.until_called("program")
            program.send_signal(fault)
            await pool.until_drained()
            assert pool.calls()["program"] < 40
            if fault == signal.SIGSTOP:
                program.send_signal(signal.SIGCONT)
                assert await asyncio.to_thread(program.wait, 30) == 0
                assert "samples are sent again" in program.log.read_text()
                assert program.log.read_text().split()[-1] == "80.0"
                assert not pool.server.client.exists(pool.keys.parts(pool.keys.groups("default")))
