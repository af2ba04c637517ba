"""What it means for one pool that a client has chosen which rewards to run."""

from infra.messages.types import SampleMeta
from infra.settings.config import Config
from infra.settings.pools import Pool


class RewardChoice:
    """The rules by which a pool's worker reads a sample's `chosen`.

    A pool without a chosen reward sends no score, so the client does not wait for that pool's queue. If the worker's
    config lacks a chosen name, the sample fails, since a score without that reward would be silently wrong.
    """

    def __init__(self, config: Config, pool: Pool) -> None:
        self._pool = pool
        self._rewards = list(pool.rewards)
        self._pool_of = {name: each.name for each in config.pools if not each.shadow for name in each.rewards}
        self._all_pools = 0 if pool.shadow else len(set(self._pool_of.values()))

    def rewards(self, meta: SampleMeta) -> list[str]:
        """Return the names of the pool's rewards that are to run, in the config's order."""
        return [name for name in self._rewards if name in meta.chosen] if meta.chosen else self._rewards

    def owes_score(self, meta: SampleMeta) -> bool:
        """Return whether the pool must send a score for the sample."""
        if self._pool.shadow:
            return meta.kind != "client"
        return bool(self.rewards(meta) or self.problem(meta))

    def pool_count(self, meta: SampleMeta) -> int:
        """Return how many pools' scores add up to the sample's reward. A shadow pool, which adds nothing, says 0."""
        if not meta.chosen or self.problem(meta):
            return self._all_pools
        return len({self._pool_of[name] for name in meta.chosen})

    def problem(self, meta: SampleMeta) -> str | None:
        """Return why the choice cannot be followed, or None if it can."""
        for name in meta.chosen:
            if name not in self._pool_of:
                known = ", ".join(map(repr, self._pool_of))
                return f"a reward worker's config has no reward {name!r:.80}. Its rewards are {known}"
        return None
