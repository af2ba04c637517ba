"""The stream operations, on every kind of server."""

import asyncio
from contextlib import asynccontextmanager

from infra.streams.broker import Broker
from infra.streams.consumer import Consumer, OutputEntry

LEASE = 0.6


@asynccontextmanager
async def stream_of(server, run, entries, groups=("g",)):
    async with Broker(server.url, run, LEASE) as broker:
        await broker.create_groups((broker.keys.prompts, group) for group in groups)
        for number in range(entries):
            await broker.call("XADD", broker.keys.prompts, "*", "n", number)
        yield broker


def consumer(broker, group="g"):
    return Consumer(broker, broker.keys.prompts, group)


def result(broker, text, part=-1):
    return OutputEntry(broker.keys.scores, {b"result": text.encode()}, part)


def results(server, broker):
    return [fields[b"result"].decode() for _, fields in server.client.xrange(broker.keys.scores)]


async def test_an_entry_that_two_workers_finish_has_one_result(any_server, run_name):
    async with stream_of(any_server, run_name, 1) as broker:
        slow, other = consumer(broker), consumer(broker)
        [entry] = await slow.read(1, 1)
        await asyncio.sleep(LEASE)
        assert [taken.id for taken in (await other.reclaim(5))[0]] == [entry.id]
        for worker, text in ((other, "first"), (other, "again"), (slow, "late")):
            worker.finish(entry.id, [result(broker, text)])
        await other.close()
        await slow.close()
        assert results(any_server, broker) == ["first"]
        assert slow.held == other.held == set()
        assert await broker.backlog(broker.keys.prompts, "g") == 0


async def test_a_live_worker_keeps_its_entry_and_a_dead_one_loses_it_within_the_lease(any_server, run_name):
    async with stream_of(any_server, run_name, 1) as broker:
        slow, other = consumer(broker), consumer(broker)
        await slow.read(1, 1)
        renewing = asyncio.create_task(slow.keep_renewing())
        await asyncio.sleep(2 * LEASE)
        assert await other.reclaim(5) == ([], False)
        renewing.cancel()
        await asyncio.sleep(LEASE - other.interval)
        [entry], _ = await other.reclaim(5)
        assert entry.deliveries == 2


async def test_a_late_renewal_does_not_take_an_entry_back(any_server, run_name):
    async with stream_of(any_server, run_name, 1) as broker:
        late, other = consumer(broker), consumer(broker)
        await late.read(1, 1)
        await asyncio.sleep(LEASE)
        assert await late.reclaim(5) == ([], False), "it still holds the entry, and must not start it again"
        await other.reclaim(5)
        await broker.script("renew", [late.stream], ["g", late.name, *late.held])
        [pending] = any_server.client.xpending_range(late.stream, "g", "-", "+", 5)
        assert pending["consumer"].decode() == other.name


async def test_a_redelivered_group_gets_only_the_parts_that_it_lacks(any_server, run_name):
    async with stream_of(any_server, run_name, 1) as broker:
        first, second = consumer(broker), consumer(broker)
        [entry] = await first.read(1, 1)
        first.finish(entry.id, [result(broker, "first 1", 1)], parts=3)
        await first.close()
        [again], _ = await second.reclaim(5)
        assert again.published == {1}
        assert again.deliveries == 1, "handing back is no fault of the entry"
        for part in (1, 2, 0):
            second.finish(entry.id, [result(broker, f"second {part}", part)], parts=3)
        await second.close()
        assert results(any_server, broker) == ["first 1", "second 2", "second 0"]
        assert any_server.pending(first.stream, "g") == 0
        assert not any_server.client.exists(broker.keys.parts(first.stream))


async def test_after_two_deaths_entries_are_handed_out_one_at_a_time(any_server, run_name):
    async with stream_of(any_server, run_name, 3) as broker:
        await consumer(broker).read(3, 1)
        await asyncio.sleep(LEASE)
        assert len((await consumer(broker).reclaim(5))[0]) == 3
        await asyncio.sleep(LEASE)
        careful = consumer(broker)
        [entry], _ = await careful.reclaim(5)
        assert entry.deliveries == 3
        assert await careful.reclaim(5) == ([], True)
        counts = [p["times_delivered"] for p in any_server.client.xpending_range(careful.stream, "g", "-", "+", 5)]
        assert counts == [3, 2, 2]


async def test_an_entry_goes_when_every_group_has_finished_it_even_behind_a_straggler(any_server, run_name):
    async def finish_all(worker, keep=0):
        for entry in (await worker.read(1000, 1))[keep:]:
            worker.finish(entry.id)
        await worker.close()

    async with stream_of(any_server, run_name, 500, groups=("g", "behind")) as broker:
        await finish_all(consumer(broker))
        assert any_server.client.xlen(broker.keys.prompts) == 500
        await finish_all(consumer(broker, "behind"), keep=1)
        assert any_server.client.xlen(broker.keys.prompts) == 2, "the straggler, and the last entry that was read"
        assert [await broker.backlog(broker.keys.prompts, group) for group in ("g", "behind")] == [0, 1]
        last = consumer(broker, "behind")
        [entry], _ = await last.reclaim(5)
        last.finish(entry.id)
        await last.close()
        assert await broker.backlog(broker.keys.prompts, "behind") == 0


async def test_a_pending_entry_that_is_deleted_by_hand_is_reported(real_server, run_name):
    async with stream_of(real_server, run_name, 2) as broker:
        deleted, kept = await consumer(broker).read(2, 1)
        await broker.call("XDEL", broker.keys.prompts, deleted.id)
        await asyncio.sleep(LEASE)
        assert [entry.id for entry in (await consumer(broker).reclaim(5))[0]] == [kept.id]
        [(_, report)] = real_server.client.xrange(broker.keys.dead)
        assert report[b"dead_entry"] == deleted.id


async def test_only_consumers_that_hold_nothing_are_forgotten(real_server, run_name):
    async with stream_of(real_server, run_name, 3) as broker:
        holder, done, living = consumer(broker), consumer(broker), consumer(broker)
        await holder.read(2, 1)
        [entry] = await done.read(1, 1)
        await broker.call("XACK", done.stream, "g", entry.id)
        await asyncio.sleep(2.2 * LEASE)
        await living.reclaim(1)
        names = {info["name"].decode() for info in real_server.client.xinfo_consumers(done.stream, "g")}
        assert names == {holder.name, living.name}


async def test_a_full_redis_pauses_publishing_and_leases_are_still_renewed(own_redis_server, run_name):
    async with stream_of(own_redis_server, run_name, 2) as broker:
        worker = consumer(broker)
        without_result, with_result = await worker.read(2, 1)
        own_redis_server.client.config_set("maxmemory", 1)
        tasks = [asyncio.create_task(worker.keep_renewing()), asyncio.create_task(worker.keep_publishing())]
        worker.finish(without_result.id)
        worker.finish(with_result.id, [result(broker, "done")])
        await asyncio.sleep(2 * LEASE)
        assert "maxmemory" in broker.outage
        assert own_redis_server.pending(worker.stream, "g") == 2
        assert await consumer(broker).reclaim(5) == ([], False)
        own_redis_server.client.config_set("maxmemory", 0)
        await worker.wait_for_fewer()
        assert results(own_redis_server, broker) == ["done"]
        assert not any(task.done() for task in tasks)


async def test_an_entry_of_five_megabytes_is_delivered(any_server, run_name):
    async with stream_of(any_server, run_name, 0) as broker:
        await broker.call("XADD", broker.keys.prompts, "*", "n", b"x" * 5_000_000)
        [entry] = await consumer(broker).read(1, 1)
        assert len(entry.fields[b"n"]) == 5_000_000


async def test_an_entry_whose_first_part_redis_has_lost_is_taken_again(any_server, run_name):
    async with stream_of(any_server, run_name, 1) as broker:
        worker = consumer(broker)
        [entry] = await worker.read(1, 1)
        publishing = asyncio.create_task(worker.keep_publishing())
        for part in (0, 1):
            any_server.client.delete(broker.keys.parts(worker.stream))
            worker.finish(entry.id, [result(broker, "part", part)], parts=2)
            await worker.wait_for_fewer()
        publishing.cancel()
        await asyncio.sleep(LEASE)
        [again], _ = await worker.reclaim(5)
        assert again.published == {1}
