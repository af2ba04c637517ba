"""The names of all Redis keys and consumer groups. docs/protocol.md says what each key holds."""

import hashlib
from collections.abc import Iterable, Sequence

from infra.settings.pools import Pool

AGENTS = "agents"
TRAINER = "trainer"
POOL, SHADOW = "pool:", "shadow:"
CLIENT_TTL_MS = 3_600_000
"""How long the keys of a client outlive it, apart from its lease."""
SHARED_QUOTA = "rs:quota:"
"""The prefix of the only keys that belong to no run."""


def shared_quota(account: str) -> list[str]:
    """Return the keys of the rate limits that all runs share for one server and API key, as `quota.lua` takes them."""
    return _quota_keys(f"{SHARED_QUOTA}{{{account}}}")


def _quota_keys(name: str) -> list[str]:
    return [name, f"{name}:requests", f"{name}:runs", f"{name}:clock"]


def pool_group(pool: Pool) -> str:
    """Return the name of a pool's consumer group. Trimming does not wait for groups whose name starts with SHADOW."""
    return (SHADOW if pool.shadow else POOL) + pool.name


class Keys:
    """The Redis keys of one run. Each starts with `rs:{RUN}:`, whose literal braces keep them in one Cluster slot."""

    def __init__(self, run: str) -> None:
        self.run = run
        self._prefix = f"rs:{{{run}}}:"
        self.prompts = self._prefix + "prompts"
        self.trajectories = self._prefix + "trajectories"
        self.scores = self._prefix + "scores"
        self.large_values = self._prefix + "large"
        self.dead = self._prefix + "dead"
        self.progress = self._prefix + "progress"
        self.state = self._prefix + "state"
        self.fingerprints = self._prefix + "fingerprints"
        self.workers = self._prefix + "workers"
        self.submitted = self._prefix + "submitted"
        self.lease = self._prefix + "lease"
        self.device_changes = self._prefix + "turns"
        self.holders = self._prefix + "holders"
        self.waiting = self._prefix + "waiting"
        self.agents_waiting = self._prefix + "waiting:agents"
        self.trainer_waiting = self._prefix + "waiting:trainer"
        self.full_set_wanted = self._prefix + "weights:wanted"
        self.clock = self._prefix + "clock"
        self.cache = self._prefix + "cache"
        self.cache_order = self._prefix + "cache:order"

    @staticmethod
    def parts(stream: str) -> str:
        """The hash that tracks a stream's incomplete entries: the parts published, or the members gathered, so far."""
        return f"{stream}:parts"

    @staticmethod
    def queued(stream: str, group: str) -> str:
        """The list whose length is the number of entries in a consumer group's queues, for an autoscaler to read."""
        return f"{stream}:queued:{group}"

    def reply(self, client: str) -> str:
        """The stream on which a client gets its scores."""
        return f"{self._prefix}reply:{client}"

    def client(self, lease: str) -> str:
        """The key of a client's lease, given as CLIENT:NUMBER. It holds the number of the client's last call."""
        return f"{self._prefix}client:{lease}"

    def is_ours(self, key: str) -> bool:
        return key.startswith(self._prefix)

    def groups(self, pool: str) -> str:
        """The stream of whole groups, for a pool with a reward that scores groups."""
        return f"{self._prefix}groups:{pool}"

    def quota(self, server: str) -> list[str]:
        """The keys of a model server's rate limits, for a run that may not use those of `shared_quota`."""
        return _quota_keys(f"{self._prefix}quota:{server}")

    def replica(self, url: str) -> str:
        """The lock that an agent worker holds while it updates the weights of a replica."""
        return f"{self._prefix}replica:{hashlib.sha256(url.encode()).hexdigest()[:12]}"

    def reading(self, url: str) -> str:
        """The key with a replica's last answer to the weight probe."""
        return f"{self.replica(url)}:reading"

    def known_good(self, server: str) -> str:
        """The key with a request that a model server has answered. Resending it tests whether the server works."""
        return f"{self._prefix}good:{server}"

    def contents(self, pools: Sequence[Pool]) -> list[str]:
        """Return the keys that starting afresh deletes. The lease, the cache and keys that expire are not listed."""
        with_parts = [self.prompts, *(self.groups(pool.name) for pool in pools)]
        streams = [self.trajectories, self.scores, self.dead, self.progress, self.device_changes, self.submitted]
        queued = [self.queued(each, pool_group(p)) for p in pools for each in (self.trajectories, self.groups(p.name))]
        others = [self.large_values, self.state, self.holders]
        return [*with_parts, *map(self.parts, with_parts), *streams, *queued, *others]

    def scoring_groups(self, pools: Iterable[Pool]) -> list[tuple[str, str]]:
        """Return each pool's (stream, group). All must exist before any trimming, or a pool would miss entries."""
        return [(self.trajectories, pool_group(pool)) for pool in pools]

    def training_groups(self, pools: Iterable[Pool]) -> list[tuple[str, str]]:
        """Return the (stream, group) of every consumer group that a training run needs."""
        trainers = [(self.trajectories, TRAINER), (self.scores, TRAINER)]
        return [(self.prompts, AGENTS), *trainers, *self.scoring_groups(pools)]
