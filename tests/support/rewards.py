"""Calling rewards directly, without a worker."""

import asyncio
import contextlib
from types import SimpleNamespace

from infra.serving.waits import WaitTracker
from reward_workers.functions.calls import RewardInput
from reward_workers.functions.loading import load_reward
from reward_workers.functions.spec import RewardSpec
from reward_workers.scorer import PoolScorer
from rewardstream.configs import config_of


def load(use, **kwargs):
    """Load a sync reward in this process, and return it as a function of its samples."""
    style = load_reward(RewardSpec(use, kwargs), WaitTracker(), print).style
    return lambda *samples: style.call([RewardInput(sample) for sample in samples])


@contextlib.asynccontextmanager
async def started_scorer(broker=None, **sections):
    """Yield a serving `PoolScorer` for a config with these sections. It needs a `broker` to use the cache."""
    config = config_of(sections)
    scorer = PoolScorer(config, config.pools[0], broker or SimpleNamespace(url=""), [], print, inline=False)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(scorer.runners.close)
        await scorer.start()
        serving = asyncio.create_task(scorer.runners.serve())
        stack.push_async_callback(asyncio.wait, [serving])
        stack.callback(serving.cancel)
        yield scorer
