"""Rewards whose values show which sample, and which group, they were computed from."""

import asyncio
import secrets
import zlib

import aiohttp


def mark(text):
    """Return a checksum, by which the ledger recognizes a text."""
    return zlib.crc32(text.encode())


def verdict(made):
    """Return the judge's score for the sample with this id."""
    return mark(made) % 1000 / 1000


async def marked(chat):
    """An agent loop that gives each rollout a new id, `made`. Rollouts end one by one, and a few are stragglers."""
    await chat.generate()
    await asyncio.sleep(secrets.randbelow(20) / 100 if secrets.randbelow(50) else 3)
    chat.evidence["made"] = secrets.token_hex(8)


async def through_the_gateway(chat):
    """An agent that holds two conversations over HTTP. Its evidence has the replies that it got."""
    replies = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {chat.api_key}"}) as session:
        for messages in ([{"role": "user", "content": "b?"}], chat.messages):
            body = {"model": "policy", "messages": messages}
            async with session.post(f"{chat.base_url}/chat/completions", json=body, raise_for_status=True) as response:
                replies.append((await response.json())["choices"][0]["message"]["content"] or "")
            await asyncio.sleep(secrets.randbelow(10) / 100)
    chat.evidence.update(made=secrets.token_hex(8), replies=replies)


async def own(sample):
    made = sample.evidence["made"]
    await asyncio.sleep(0.3 if mark(made) % 10 == 0 else 0)
    return {"score": sample.response.count("a") / 4, "mark": mark(made + sample.response)}


def peers(samples):
    return [{"score": 0, "peers": sum(mark(sample.evidence["made"]) for sample in samples)}] * len(samples)
