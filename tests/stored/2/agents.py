import asyncio
from pathlib import Path

import aiohttp


async def branching(chat):
    """Reply twice, and ask a question of its own through the gateway. The row may make this wait or fail."""
    while chat.extra.get("slow") and Path(__file__).with_name("hold").exists():
        await asyncio.sleep(0.02)
    if chat.extra.get("silent"):
        return
    chat.reward(len(set((await chat.generate()).text)))
    request = {"model": "policy", "messages": [{"role": "user", "content": "b?"}]}
    async with aiohttp.ClientSession(headers={"x-api-key": chat.api_key}, raise_for_status=True) as session:
        await session.post(f"{chat.base_url}/chat/completions", json=request)
    chat.add("user", "c?")
    await chat.generate()


class Game:
    """A game that crashes on an action with a digit."""

    def reset(self, seed):
        return "d?", {}

    def step(self, text):
        if any(map(str.isdigit, text)):
            raise ValueError("no digits")
        return "", 1.0, True, False, {}
