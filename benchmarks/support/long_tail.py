"""Agent loops whose rollouts wait, as they would for tools, and a reward that always has signal."""

import asyncio
import random
from typing import Any

SECONDS, WEIGHTS = (0.05, 2.5, 15.0), (95, 4.6, 0.4)
"""The waits of a long tail, and how many of a hundred rollouts have each."""


async def long_tail(chat: Any) -> None:
    """Replies once, and then waits. The reply is sampled first, so a slow rollout is also a stale one."""
    await chat.generate()
    [seconds] = random.choices(SECONDS, WEIGHTS)
    chat.evidence["seconds"] = seconds
    await asyncio.sleep(seconds)


async def even_wait(chat: Any, seconds: float) -> None:
    await chat.generate()
    await asyncio.sleep(seconds)


def noise(sample: Any) -> float:
    return random.random()
