"""The names of all Redis keys and consumer groups. docs/protocol.md says what each key holds."""

import hashlib
from collections.abc import Iterable

from infra.settings.pools import Pool

AGENTS = "agents"
TRAINER = "trainer"
POOL, SHADOW = "pool:", "shadow:"
CLIENT_TTL_MS = 3_600_000
"""How long the keys of a client outlive it."""


def pool_group(pool: Pool) -> str:
    """Return the name of a pool's consumer group. Trimming does not wait for groups whose name starts with SHADOW."""
    return (SHADOW if pool.shadow else POOL) + pool.name


class Keys:
    """The Redis keys of one run. Each starts with `rs:{RUN}:`, whose literal braces keep them in one Cluster slot."""

    def __init__(self, run: str) -> None:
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
        self.cache = self._prefix + "cache"
        self.cache_order = self._prefix + "cache:order"

    @staticmethod
    def parts(stream: str) -> str:
        """The hash that tracks a stream's incomplete entries: the parts published, or the members gathered, so far."""
        return f"{stream}:parts"

    def reply(self, client: str) -> str:
        """The stream on which a client gets its scores."""
        return f"{self._prefix}reply:{client}"

    def client(self, client: str) -> str:
        """The key with the number of the last call that Redis has received from a client."""
        return f"{self._prefix}client:{client}"

    def is_ours(self, key: str) -> bool:
        return key.startswith(self._prefix)

    def groups(self, pool: str) -> str:
        """The stream of whole groups, for a pool with a reward that scores groups."""
        return f"{self._prefix}groups:{pool}"

    def quota(self, server: str) -> list[str]:
        """The two keys of a model server's shared rate limits, as `quota.lua` takes them."""
        return [f"{self._prefix}quota:{server}", f"{self._prefix}quota:{server}:requests"]

    def replica(self, url: str) -> str:
        """The lock that an agent worker holds while it updates the weights of a replica."""
        return f"{self._prefix}replica:{hashlib.sha256(url.encode()).hexdigest()[:12]}"

    def reading(self, url: str) -> str:
        """The key with a replica's last answer to the weight probe."""
        return f"{self.replica(url)}:reading"

    def known_good(self, server: str) -> str:
        """The key with a request that a model server has answered. Resending it tests whether the server works."""
        return f"{self._prefix}good:{server}"

    def contents(self, pools: Iterable[Pool]) -> list[str]:
        """Return the keys that starting afresh deletes. The lease, the cache and keys that expire are not listed."""
        with_parts = [self.prompts, *(self.groups(pool.name) for pool in pools)]
        streams = [self.trajectories, self.scores, self.dead, self.progress, self.device_changes, self.submitted]
        return [*with_parts, *map(self.parts, with_parts), *streams, self.large_values, self.state, self.holders]

    def scoring_groups(self, pools: Iterable[Pool]) -> list[tuple[str, str]]:
        """Return each pool's (stream, group). All must exist before any trimming, or a pool would miss entries."""
        return [(self.trajectories, pool_group(pool)) for pool in pools]

    def training_groups(self, pools: Iterable[Pool]) -> list[tuple[str, str]]:
        """Return the (stream, group) of every consumer group that a training run needs."""
        trainers = [(self.trajectories, TRAINER), (self.scores, TRAINER)]
        return [(self.prompts, AGENTS), *trainers, *self.scoring_groups(pools)]
