"""Compares Redis with a model of the stream protocol, after each of a random sequence of operations."""

import asyncio
import secrets
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from infra.streams.broker import Broker
from infra.streams.consumer import SHARED_DELIVERIES, Consumer, OutputEntry
from infra.streams.fair_consumer import FairConsumer
from infra.streams.shares import share_of

LEASE = 1000  # Long enough that only the rule `expire` makes an entry expire.
GROUPS = ("pool:a", "pool:a", "pool:a", "trainer", "shadow:s")
WORKERS, COUNTS = st.integers(0, len(GROUPS) - 1), st.integers(1, 4)
PARTS = 2  # The number of parts of each entry's result, in the pool's group.


@dataclass
class PendingEntry:
    """The model's record of an entry that a consumer has taken and not finished."""

    owner: str
    deliveries: int = 1
    expired: bool = False
    published: set = field(default_factory=set)


class ProtocolModel(RuleBasedStateMachine):
    """A state machine that applies each operation both to Redis and to a plain Python model."""

    def __init__(self, server, trims_exactly):
        super().__init__()
        self.runner, self.client, self.trims_exactly = asyncio.Runner(), server.client, trims_exactly
        self.broker = Broker(server.url, secrets.token_hex(4), LEASE)
        self.stream = self.broker.keys.prompts
        self.runner.run(self.broker.create_groups((self.stream, group) for group in GROUPS))
        self.workers = [Consumer(self.broker, self.stream, group) for group in GROUPS]
        self.ids, self.results = [], []
        self.last_read, self.pending = dict.fromkeys(GROUPS, -1), {group: {} for group in GROUPS}

    def teardown(self):
        self.runner.run(self.broker.__aexit__())
        self.runner.close()

    @initialize()
    def begin(self):
        self.publish(8)
        for who in range(len(GROUPS)):
            self.read(who, 2)

    @rule(count=COUNTS)
    def publish(self, count):
        """An entry this large is a block of its own, which Redis can trim."""
        self.ids += [self.client.xadd(self.stream, {"filler": bytes(4100)}) for _ in range(count)]

    @rule(who=WORKERS, count=COUNTS)
    def read(self, who, count):
        worker, stored = self.workers[who], self.stored()
        unread = self.ids[self.last_read[worker.group] + 1 :]
        expected = [entry_id for entry_id in unread if entry_id in stored or not self.is_shadow(worker.group)][:count]
        if expected:
            assert [entry.id for entry in self.runner.run(worker.read(count, 0.001))] == expected
            self.last_read[worker.group] = self.ids.index(expected[-1])
            self.pending[worker.group] |= {entry_id: PendingEntry(worker.name) for entry_id in expected}

    @rule(who=WORKERS)
    def expire(self, who):
        group, stored = GROUPS[who], self.stored()
        for entry_id, pending in self.pending[group].items():
            if entry_id in stored:
                aged = {"idle": 1000 * LEASE, "retrycount": pending.deliveries, "justid": True}
                self.client.xclaim(self.stream, group, pending.owner, 0, [entry_id], **aged)
                pending.expired = True

    @rule(idle=WORKERS)
    def renew(self, idle):
        for who in set(range(len(GROUPS))) - {idle}:
            self.renew_one(who)

    def renew_one(self, who):
        worker, stored = self.workers[who], self.stored()
        self.runner.run(self.broker.script("renew", [self.stream], [worker.group, worker.name, *worker.held]))
        for entry_id, pending in self.pending[worker.group].items():
            pending.expired &= not (pending.owner == worker.name and entry_id in worker.held and entry_id in stored)

    @rule(who=WORKERS, count=COUNTS, after_the_lease=st.booleans())
    def reclaim(self, who, count, after_the_lease):
        if after_the_lease:
            self.expire(who)
        worker, expected = self.workers[who], []
        if self.is_shadow(worker.group):
            return
        expired = [pair for pair in self.pending[worker.group].items() if pair[1].expired]
        for entry_id, pending in expired[: count + len(worker.held)]:
            alone = pending.deliveries >= SHARED_DELIVERIES
            if entry_id in worker.held or (alone and (worker.held or expected)):
                continue
            pending.owner, pending.deliveries, pending.expired = worker.name, pending.deliveries + 1, False
            expected.append((entry_id, pending.deliveries, pending.published))
            if alone or len(expected) == count:
                break
        taken, _ = self.runner.run(worker.reclaim(count))
        assert [(entry.id, entry.deliveries, entry.published) for entry in taken] == expected

    @rule(
        who=WORKERS, choices=st.lists(st.tuples(st.integers(0, 9), st.integers(0, PARTS - 1)), min_size=1, max_size=6)
    )
    def finish(self, who, choices):
        """The worker may have lost the entry since, and may repeat itself."""
        worker, pendings = self.workers[who], self.pending[GROUPS[who]]
        held, parts, before = list(worker.held), PARTS if worker.group == "pool:a" else 0, set(pendings)
        for place, part in choices if held else ():
            entry_id = held[place % len(held)]
            result = f"{worker.name} {entry_id} {part}".encode()
            worker.finish(
                entry_id, [OutputEntry(self.broker.keys.scores, {b"r": result}, part if parts else -1)], parts
            )
            if (pending := pendings.get(entry_id)) and part not in pending.published:
                self.results.append(result)
                pending.published.add(part)
                if len(pending.published) >= parts:
                    del pendings[entry_id]
        self.runner.run(worker._flush())
        if (finished := before - set(pendings)) and self.trims_exactly:
            assert set(self.stored()) <= set(self.ids[self.oldest_kept() :])
            assert finished & set(self.stored()) <= self.needed()

    @rule(who=WORKERS, dies=st.booleans())
    def leave(self, who, dies):
        worker = self.workers[who]
        if not dies and not self.is_shadow(worker.group):
            self.runner.run(worker.close())
            for pending in (p for p in self.pending[worker.group].values() if p.owner == worker.name):
                pending.deliveries, pending.expired = max(0, pending.deliveries - 1), True
        self.workers[who] = Consumer(self.broker, self.stream, worker.group)

    @invariant()
    def redis_agrees(self):
        assert [fields[b"r"] for _, fields in self.client.xrange(self.broker.keys.scores)] == self.results
        assert self.needed() <= set(self.stored())
        for group, pendings in self.pending.items():
            found = self.client.xpending_range(self.stream, group, "-", "+", 1000)
            assert [p["time_since_delivered"] >= 1000 * LEASE for p in found] == [p.expired for p in pendings.values()]
            assert [(p["message_id"], p["consumer"].decode(), p["times_delivered"]) for p in found] == [
                (entry_id, pending.owner, pending.deliveries) for entry_id, pending in pendings.items()
            ]
        half_done = {entry_id for entry_id, pending in self.pending["pool:a"].items() if pending.published}
        assert set(self.client.hkeys(self.broker.keys.parts(self.stream))) == half_done

    def needed(self):
        """A group needs its pending entries, the last entry that it has read, and all later ones."""
        groups = (group for group in GROUPS if not self.is_shadow(group))
        return {each for g in groups for each in [*self.pending[g], *self.ids[max(0, self.last_read[g]) :]]}

    def oldest_kept(self):
        return min(map(self.ids.index, self.needed()))

    def stored(self):
        return [entry_id for entry_id, _ in self.client.xrange(self.stream)]

    @staticmethod
    def is_shadow(group):
        return group.startswith("shadow:")


def test_redis_and_the_model_agree_after_every_operation(any_server, request):
    is_real = "fakeredis" not in request.node.name
    chosen = settings(max_examples=20 if is_real else 5, stateful_step_count=60)
    run_state_machine_as_test(lambda: ProtocolModel(any_server, trims_exactly=is_real), settings=chosen)


CLIENTS = ("", "team@1", "team@2", "@3", "released")  # The run, clients with leases, and a client of release 0.1.
SENDERS, POOLS = st.sampled_from(CLIENTS), ("pool:a", "pool:a", "pool:b")
POOL_WORKERS = st.integers(0, len(POOLS) - 1)


class QueueModel(RuleBasedStateMachine):
    """A model of the shares' queues and of cancelling. Each entry is in one state for each pool."""

    def __init__(self, server):
        super().__init__()
        self.runner, self.client = asyncio.Runner(), server.client
        self.broker = Broker(server.url, secrets.token_hex(4), LEASE)
        self.keys, self.stream = self.broker.keys, self.broker.keys.trajectories
        self.runner.run(self.broker.create_groups((self.stream, pool) for pool in POOLS))
        self.workers = [FairConsumer(self.broker, self.stream, pool) for pool in POOLS]
        self.sent, self.cancelled, self.results = {}, set(), []
        self.leases = dict.fromkeys(CLIENTS[1:4], 0)
        # "unread", "queued", "done", or the name of the worker that has the entry.
        self.states = {pool: {} for pool in POOLS}
        for client in self.leases:
            self.client.set(self.lease_key(client), 0)

    def teardown(self):
        self.runner.run(self.broker.__aexit__())
        self.runner.close()

    @rule(senders=st.lists(SENDERS, min_size=1, max_size=4))
    def publish(self, senders):
        for sender in senders:
            fields = {"group": f"g-{len(self.sent)}", "round": self.leases.get(sender, 0), "filler": bytes(4100)}
            entry_id = self.client.xadd(self.stream, fields | ({"reply": sender} if sender else {}))
            self.sent[entry_id] = sender, fields["round"]
            for states in self.states.values():
                states[entry_id] = "unread"

    @rule(client=st.sampled_from(CLIENTS[1:4]))
    def lose_the_lease(self, client):
        self.client.delete(self.lease_key(client))
        self.cancelled |= {entry_id for entry_id, (sender, _) in self.sent.items() if sender == client}
        self.leases[client] += 1
        self.client.set(self.lease_key(client), 0)

    @rule(client=st.sampled_from(CLIENTS[1:4]), place=st.integers(0, 9))
    def cancel_a_group(self, client, place):
        ids = list(self.sent)
        wanted = [n for n, each in enumerate(ids) if self.sent[each][0] == client and each not in self.cancelled]
        if wanted:
            self.cancelled.add(ids[number := wanted.pop(place % len(wanted))])
            args = [60_000, min(wanted, default=len(ids)), number]
            self.runner.run(self.broker.script("cancel", [f"{self.lease_key(client)}:cancelled"], args))

    @rule(who=POOL_WORKERS)
    def sort(self, who):
        states = self.states[POOLS[who]]
        for entry_id in self.in_state(who, "unread"):
            states[entry_id] = "done" if entry_id in self.cancelled else "queued"
        assert self.runner.run(self.workers[who].queues()) == Counter(map(self.share, self.in_state(who, "queued")))

    @rule(who=POOL_WORKERS, sender=SENDERS, count=COUNTS)
    def take(self, who, sender, count):
        worker, share, expected = self.workers[who], share_of(sender.encode()), []
        for entry_id in self.in_state(who, "queued"):
            if self.share(entry_id) == share and len(expected) < count:
                self.states[worker.group][entry_id] = "done" if entry_id in self.cancelled else worker.name
                expected += [entry_id] * (entry_id not in self.cancelled)
        worker._ledger.divide({share: count}, count)
        assert [entry.id for entry in self.runner.run(worker.take([(share, count)]))] == expected

    @rule(who=POOL_WORKERS, count=COUNTS)
    def read_in_order(self, who, count):
        worker = self.workers[who]
        if expected := self.in_state(who, "unread")[:count]:
            assert [entry.id for entry in self.runner.run(Consumer.read(worker, count, 0.001))] == expected
            self.states[worker.group] |= dict.fromkeys(expected, worker.name)

    @rule(who=POOL_WORKERS)
    def withdraw_cancelled(self, who):
        worker = self.workers[who]
        expected = self.cancelled.intersection(worker.held)
        self.runner.run(worker.withdraw_cancelled(older_than=0))
        assert {entry_id for entry_id, work in worker.work.items() if work.is_withdrawn} == expected
        worker.let_go(expected)
        self.states[worker.group] |= dict.fromkeys(expected, "done")

    @rule(who=POOL_WORKERS, count=COUNTS)
    def return_to_queues(self, who, count):
        worker = self.workers[who]
        ids = list(worker.held)[-count:]
        self.runner.run(worker.return_to_queues(ids))
        self.states[worker.group] |= dict.fromkeys(set(ids).intersection(self.in_state(who, worker.name)), "queued")

    @rule(frozen=st.integers(0, 1))
    def take_over(self, frozen):
        """The frozen worker goes on believing that it holds its entries. Queued entries are not taken over."""
        slow, worker = self.workers[frozen], self.workers[1 - frozen]
        expected = [entry_id for entry_id in self.in_state(frozen, slow.name) if entry_id not in worker.held]
        for entry_id in expected:
            self.client.xclaim(self.stream, slow.group, slow.name, 0, [entry_id], 1000 * LEASE, None, 1, justid=True)
        assert [entry.id for entry in self.runner.run(worker.reclaim(1000))[0]] == expected
        self.states[worker.group] |= dict.fromkeys(expected, worker.name)

    @rule(who=POOL_WORKERS, count=COUNTS)
    def finish(self, who, count):
        worker, states = self.workers[who], self.states[POOLS[who]]
        for entry_id in list(worker.held)[-count:]:
            result = f"{worker.name} {entry_id}".encode()
            worker.finish(entry_id, [OutputEntry(self.keys.scores, {b"r": result})])
            self.results += [result] * (states[entry_id] != "done")
            states[entry_id] = "done"
        self.runner.run(worker._flush())

    @invariant()
    def redis_agrees(self):
        assert [fields[b"r"] for _, fields in self.client.xrange(self.keys.scores)] == self.results
        stored = {entry_id for entry_id, _ in self.client.xrange(self.stream)}
        for pool, states in self.states.items():
            owners = {
                entry_id: b"queue:" + self.share(entry_id) if state == "queued" else state.encode()
                for entry_id, state in states.items()
                if state not in ("unread", "done")
            }
            found = self.client.xpending_range(self.stream, pool, "-", "+", 1000)
            assert {pending["message_id"]: pending["consumer"] for pending in found} == owners
            unfinished = {entry_id for entry_id, state in states.items() if state != "done"}
            assert unfinished <= stored
            assert self.runner.run(self.broker.backlog(self.stream, pool)) == len(unfinished)

    def in_state(self, who, state):
        return [entry_id for entry_id, found in self.states[POOLS[who]].items() if found == state]

    def share(self, entry_id):
        return share_of(self.sent[entry_id][0].encode())

    def lease_key(self, client):
        return self.keys.client(f"{client}:{self.leases[client]}")


def test_the_queues_in_redis_and_their_model_agree_after_every_operation(any_server, request):
    chosen = settings(max_examples=3 if "fakeredis" in request.node.name else 15, stateful_step_count=50)
    run_state_machine_as_test(lambda: QueueModel(any_server), settings=chosen)
