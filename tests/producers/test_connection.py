"""What a client does when its calls are repeated or lost, and when a consumer group has stopped."""

import asyncio
import contextlib

import pytest

from infra.streams.broker import Broker
from infra.tasks import race
from producers.clients import connection
from producers.clients.submit import Submitter
from reward_workers.worker import RewardWorker
from rewardstream import Sample
from rewardstream.configs import config_of
from tests.support.processes import eventually


@contextlib.asynccontextmanager
async def client_of(broker, patience=30):
    submitter = Submitter(broker, patience)
    serving = asyncio.create_task(submitter.serve())

    async def score(responses):
        samples = ((None, Sample(response=response, ground_truth="a")) for response in responses)
        return [score async for _, score in submitter.score(samples)]

    yield score
    serving.cancel()


async def with_a_worker(broker, work):
    config = config_of({"rewards": {"exact": "exact"}})
    await (worker := RewardWorker(config, config.pools[0], broker, [], inline=True)).start()
    await race(working := asyncio.ensure_future(work), worker.serve(asyncio.Event()))
    return working.result()


async def test_a_call_that_is_repeated_adds_its_samples_once(any_server, run_name):
    class RepeatingBroker(Broker):
        """A broker that sends every script call twice, as after a lost reply."""

        async def script(self, *arguments):
            await super().script(*arguments)
            return await super().script(*arguments)

    async with RepeatingBroker(any_server.url, run_name) as repeating, client_of(repeating) as score:
        async with Broker(any_server.url, run_name) as broker:
            assert [s.reward for s in await with_a_worker(broker, score("aba"))] == [1, 0, 1]
        assert any_server.client.xlen(broker.keys.trajectories) == 3


async def test_samples_that_redis_has_lost_are_sent_again(any_server, run_name, monkeypatch):
    monkeypatch.setattr(connection, "_CHECK_SECONDS", 0.05)
    async with Broker(any_server.url, run_name) as broker, client_of(broker) as score:
        waiting, keys = asyncio.ensure_future(score("ab")), broker.keys
        await eventually(lambda: any_server.client.xlen(keys.trajectories))
        [(_, fields), _] = any_server.client.xrange(keys.trajectories)
        any_server.client.delete(keys.trajectories, keys.submitted, keys.client(f"{fields[b'reply'].decode()}:0"))
        assert [s.reward for s in await with_a_worker(broker, waiting)] == [1, 0]
        assert any_server.client.xlen(keys.trajectories) == 2


@pytest.mark.slow
async def test_a_group_that_has_stopped_holds_clients_back_and_is_named(real_server, run_name, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BYTES_IN_REDIS", 100_000)
    stopped = "trainer"

    async def work():
        outcomes = [await score(["b" * 10_000] * 4) for _ in range(5)]
        assert [scores[0].status for scores in outcomes] == ["scored"] * 4 + ["failed"]
        assert f"the consumer group '{stopped}' has not finished" in outcomes[-1][0].error
        assert real_server.client.xlen(stream) == 16
        real_server.client.xgroup_destroy(stream, stopped)
        real_server.client.xtrim(stream, 1, approximate=False)
        assert [(await score(["b" * 10_000] * 4))[0].status for _ in range(10)] == ["scored"] * 10

    async with Broker(real_server.url, run_name) as broker, client_of(broker, patience=3) as score:
        real_server.client.xgroup_create(stream := broker.keys.trajectories, stopped, "0", mkstream=True)
        await with_a_worker(broker, work())


async def test_a_shadow_pool_without_workers_holds_nobody_back(real_server, run_name, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BYTES_IN_REDIS", 100_000)

    async def work():
        return [(await score(["b" * 10_000]))[0].status for _ in range(200)]

    async with Broker(real_server.url, run_name) as broker, client_of(broker) as score:
        real_server.client.xgroup_create(broker.keys.trajectories, "shadow:idle", "0", mkstream=True)
        assert await with_a_worker(broker, work()) == ["scored"] * 200
        assert real_server.client.xlen(broker.keys.trajectories) == 1
        assert real_server.client.xlen(broker.keys.submitted) <= 64
