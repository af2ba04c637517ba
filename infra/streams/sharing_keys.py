"""The names of the Redis keys with which teams and runs share workers and quotas."""

from infra.streams.keys import Keys

SHARED_QUOTA = "rs:quota:"
"""The prefix of the only keys that belong to no run."""


def shared_quota(account: str) -> list[str]:
    """Return the keys of the rate limits that all runs share for one server and API key, as `quota.lua` takes them."""
    return _quota_keys(f"{SHARED_QUOTA}{{{account}}}")


def _quota_keys(name: str) -> list[str]:
    return [name, f"{name}:requests", f"{name}:runs", f"{name}:clock"]


class SharingKeys(Keys):
    """A run's keys, with those of its queues and quotas."""

    def __init__(self, run: str) -> None:
        super().__init__(run)
        self.run = run
        self.clock = self._prefix + "clock"

    @staticmethod
    def queued(stream: str, group: str) -> str:
        """The list whose length is the number of entries in a consumer group's queues, for an autoscaler to read."""
        return f"{stream}:queued:{group}"

    def quota(self, server: str) -> list[str]:
        """The keys of a model server's rate limits, for a run that may not use those of `shared_quota`."""
        return _quota_keys(f"{self._prefix}quota:{server}")
