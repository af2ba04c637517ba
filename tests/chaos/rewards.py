"""Rewards whose values show which sample, and which group, they were computed from."""

import asyncio
import random
import secrets
import zlib

import aiohttp


def mark(text):
    """Return a checksum, by which the ledger recognizes a text."""
    return zlib.crc32(text.encode())


def verdict(made):
    """Return the judge's score for the sample with this id."""
    return mark(made) % 1000 / 1000


def large_values(row):
    """Return the large values of the row with this number. Every third row has some, and a few have a large prompt."""
    if row % 3:
        return {}
    text = random.Random(row).randbytes(2500).hex()
    values = [{"ground_truth": text}, {"ground_truth": {"inputs": [text]}, "hint": text[::-1]}][row % 2]
    return values | ({"prompt": f"{row}{'🙂' * 1030}?"} if row % 60 == 0 else {})


def check_large_values(sample):
    """Fail unless a run's sample has the large values of its own row."""
    given = {"prompt": sample.prompt, "ground_truth": sample.ground_truth, **sample.extra}
    for name, value in large_values(sample.extra.get("row", 1)).items():
        assert given[name] == value, f"the sample has another {name}: {given[name]!r:.100}"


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
    check_large_values(sample)
    made = sample.evidence["made"]
    await asyncio.sleep(0.3 if mark(made) % 10 == 0 else 0)
    return {"score": sample.response.count("a") / 4, "mark": mark(made + sample.response)}


def peers(samples):
    for sample in samples:
        check_large_values(sample)
    return [{"score": 0, "peers": sum(mark(sample.evidence["made"]) for sample in samples)}] * len(samples)
