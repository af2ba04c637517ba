"""The runners of all of one pool's rewards, and of its manager if a user has written it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from infra.settings.config import Config
from infra.settings.pools import Pool
from infra.settings.schema import RewardSettings
from infra.streams.shares import EntryWork
from infra.tasks import gather_all, race
from reward_workers.functions.spec import RewardSpec
from reward_workers.hosting.runner import WORK_AHEAD_SECONDS, RewardRunner
from reward_workers.managers import BUILTIN_MANAGERS

_MAX_CAPACITY = 256  # The most samples that a worker holds, unless a reward can work on more at once.


class PoolRunners:
    """The `RewardRunner` objects of one worker, which start, serve and stop together.

    Each reward runs in processes of its own, and so does a user's manager. A built-in manager cannot hang or crash, so
    it has no runner, which saves a round trip for each sample.
    """

    def __init__(
        self,
        config: Config,
        pool: Pool,
        redis_url: str,
        search: Sequence[str],
        report_outage: Callable[[str], None],
        inline: bool,
    ) -> None:
        def new_runner(title: str, settings: RewardSettings, manager_of: list[str] | None = None) -> RewardRunner:
            spec = replace(_spec_of(settings, config, pool, redis_url, search), manager_of=manager_of)
            return RewardRunner(title, spec, settings, report_outage, inline=inline)

        self.rewards = {name: new_runner(f"reward {name!r}", reward) for name, reward in pool.rewards.items()}
        self.user_manager: RewardRunner | None = None
        self._all = list(self.rewards.values())
        if (manager := pool.settings.manager) not in BUILTIN_MANAGERS:
            timeout = max(reward.timeout for reward in pool.rewards.values())
            settings = RewardSettings(use=manager, kwargs=pool.settings.manager_kwargs, timeout=timeout)
            self.user_manager = new_runner(f"manager {manager!r}", settings, [r.use for r in pool.rewards.values()])
            self._all.append(self.user_manager)

    async def start(self) -> None:
        """Load the rewards and the manager. Raises InputError for the first of them that cannot be used."""
        await gather_all(runner.start() for runner in self._all)

    async def move(self, on_device: bool) -> None:
        """Move the rewards' models onto the pool's device or off it."""
        await gather_all(runner.move(on_device) for runner in self.rewards.values() if runner.settings.runs_a_model)

    async def serve(self) -> None:
        """Read the answers of the reward processes until cancelled. Requests are answered only while this runs."""
        await race(*(runner.serve() for runner in self._all))

    async def close(self) -> None:
        await gather_all(runner.close() for runner in self._all)

    @property
    def capacity(self) -> int:
        """How many samples the worker should hold: enough to keep the slowest reward busy during the longest call."""
        slowest_rate = min(runner.samples_per_second for runner in self._all)
        longest_call = max(runner.call_seconds for runner in self._all)
        limit = max(_MAX_CAPACITY, *(runner.concurrent_samples for runner in self._all))
        return max(1, min(int(slowest_rate * (longest_call + WORK_AHEAD_SECONDS)), limit))

    def drop_withdrawn(self) -> None:
        """Stop scoring the samples whose work has been withdrawn."""
        for runner in self._all:
            runner.drop_withdrawn()

    def queued_work(self) -> set[EntryWork]:
        """Return the work that waits in the queue of any reward."""
        return {work for runner in self._all for work in runner.queued_work()}

    def running_work(self) -> set[EntryWork]:
        """Return the work that the process of any reward has."""
        return {work for runner in self._all for work in runner.running_work()}


def _spec_of(settings: RewardSettings, config: Config, pool: Pool, redis_url: str, search: Sequence[str]) -> RewardSpec:
    """Return all that a child process must know to load and call one function."""
    data = config.settings.data
    return RewardSpec(
        use=settings.use,
        kwargs=settings.kwargs,
        timeout=settings.timeout,
        scope=settings.scope,
        search=search,
        cached=settings.cache,
        uses_gpu=settings.runs_a_model,
        shares_device=settings.runs_a_model and pool.name in config.mode.sharing_pools,
        server=settings.server.model_dump() if settings.server else None,
        redis_url=redis_url if settings.server else "",
        run=config.run,
        steps=config.run_steps,
        truth_column=data.columns.ground_truth if data else None,
        source_truth_columns=data.source_truth_columns if data else {},
        max_new_tokens=config.rollout.max_new_tokens,
        model=config.settings.model.name if config.settings.model else None,
        sampling=config.rollout.model_dump(include={"temperature", "max_length", "max_new_tokens"}),
    )
