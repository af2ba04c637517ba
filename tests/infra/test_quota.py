"""A model server's rate limits, as several runs and several clients share them."""

import asyncio
import contextlib
import time

import pytest

from infra.serving.quota import Quota
from infra.serving.waits import WaitTracker, current_share
from infra.settings.schema import ServerSettings
from infra.streams.broker import Broker

SECRET = "sk-very-secret"


@pytest.fixture
def settings(run_name, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    return lambda **limits: ServerSettings(
        **{"model": run_name, "urls": ["http://127.0.0.1:1"], "api_key_env": "KEY"} | limits
    )


async def spend(url, workers, count, seconds=0.0):
    """Have each (run, server) ask for requests without a pause. Returns the runs and times of the first `count`."""
    started, enough = [], asyncio.Event()

    async def ask(run, quota):
        while True:
            async with quota.request(100):
                started.append((run, time.monotonic()))
                if len(started) >= count:
                    enough.set()
                await asyncio.sleep(seconds)

    async with contextlib.AsyncExitStack() as stack:
        tasks = []
        for run, server in workers:
            quota = Quota(server, await stack.enter_async_context(Broker(url, run)), WaitTracker(), 30)
            tasks += [asyncio.ensure_future(ask(run, quota)) for _ in range(3)]
        await asyncio.wait([waiting := asyncio.ensure_future(enough.wait()), *tasks], return_when="FIRST_COMPLETED")
        for task in (waiting, *tasks):
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [end for end in ends if isinstance(end, Exception)]
    return [run for run, _ in started[:count]], [moment for _, moment in started[:count]]


async def test_two_runs_keep_to_one_quota_and_the_key_stays_out_of_redis(any_server, settings):
    began = time.monotonic()
    workers = [(run, settings(requests_per_minute=1200)) for run in "ab"]
    runs, times = await spend(any_server.url, workers, 11)
    assert times[-1] - began >= 10 * 0.05 and set(runs) == {"a", "b"}
    assert SECRET.encode() not in b" ".join(any_server.client.scan_iter())


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [({"requests_per_minute": 3000}, 0), ({"tokens_per_minute": 300_000}, 0), ({"concurrency": 2}, 0.04)],
)
async def test_a_run_with_more_workers_gets_no_more_of_the_quota(redis_server, settings, limit, seconds):
    workers = [("small", settings(**limit)), *[("large", settings(**limit))] * 5]
    runs, _ = await spend(redis_server.url, workers, 60, seconds)
    assert 20 <= runs.count("small") <= 40


async def test_another_key_has_a_quota_of_its_own(redis_server, settings, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-other")
    workers = [(name, settings(requests_per_minute=0.1, api_key_env=name)) for name in ("KEY", "OTHER_KEY")]
    assert sorted((await spend(redis_server.url, workers, 2))[0]) == ["KEY", "OTHER_KEY"]


async def test_a_user_that_is_limited_to_its_run_keeps_a_quota_for_the_run(own_redis_server, settings, caplog):
    own_redis_server.client.execute_command("ACL SETUSER me on >pw ~rs:{a}:* +@all")
    began, url = time.monotonic(), own_redis_server.url.replace("://", "://me:pw@")
    _, times = await spend(url, [("a", settings(requests_per_minute=1200))], 4)
    assert times[-1] - began >= 3 * 0.05
    assert "shares no rate limit with others" in caplog.text


async def test_a_clients_request_does_not_wait_behind_all_of_anothers(redis_server, run_name, settings):
    order = []

    async def ask(share):
        current_share.set(share)
        async with quota.request(1):
            order.append(share)

    async with Broker(redis_server.url, run_name) as broker:
        quota = Quota(settings(requests_per_minute=30_000), broker, WaitTracker(), 30)
        await asyncio.gather(*map(ask, [b"flood"] * 20 + [b"single"]))
    assert order.index(b"single") <= 2
