"""The time that the gateway adds to a call. The policy answers at once, so all of a call's time counts."""

import asyncio
import json
import statistics
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from agent_workers.generation import Completion, GenerationRequest
from agent_workers.rollout import RolloutRunner
from benchmarks.support.report import REPEATS, row
from infra import descriptors
from infra.messages.types import Row, SampleMeta
from infra.models.chat import PromptEncoder
from infra.settings.config import Config
from infra.settings.load import settings_of
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream import Conversation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "The tool has found several results for your last search, and here is the next. " * 9
REPLY = "I will look at that result, and then decide. " * 4
TOKENS_A_TURN = 200  # A question, a reply and the template's tokens together have a few more.
TURNS = 8_000 // TOKENS_A_TURN
MEASURED_TURNS = 10
ROUTES = {"chat/completions": "messages", "responses": "input", "messages": "messages"}


def main() -> None:
    descriptors.raise_limit()
    asyncio.run(measure())


async def agent(chat: Conversation) -> None:
    """Hold a conversation through the gateway, and keep the time of each call."""
    chat.evidence["ms"] = await converse(chat.base_url, chat.api_key, chat.extra["route"], chat.extra["turns"])


async def converse(base_url: str, key: str, route: str, turns: int) -> list[float]:
    messages: list[dict[str, str]] = []
    times = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}, raise_for_status=True) as session:
        for turn in range(turns):
            messages.append({"role": "user", "content": f"{turn}. {QUESTION}"})
            limit = {"max_tokens": 256} if route == "messages" else {}
            body = json.dumps({"model": "policy", ROUTES[route]: messages, **limit}).encode()
            began = time.perf_counter()
            async with session.post(f"{base_url}/{route}", data=body) as response:
                await response.read()
            times.append(1000 * (time.perf_counter() - began))
            messages.append({"role": "assistant", "content": REPLY})
    return times


class RepeatingPolicy:
    """A backend that gives the same reply to every request, after `seconds`."""

    def __init__(self, encoder: PromptEncoder, seconds: float = 0) -> None:
        self._ids = [*encoder.tokenizer.encode(REPLY, add_special_tokens=False), encoder.tokenizer.eos_token_id]
        self._seconds = seconds
        self._waiting = self.most_waiting = self.longest_prompt = 0

    async def __call__(self, request: GenerationRequest) -> Completion:
        self._waiting += 1
        self.most_waiting = max(self.most_waiting, self._waiting)
        self.longest_prompt = max(self.longest_prompt, len(request.prompt))
        await asyncio.sleep(self._seconds)
        self._waiting -= 1
        return Completion(self._ids, [-1.0] * len(self._ids), "end")


async def measure() -> None:
    config = Config(settings_of({"model": {"name": MODEL}, "agents": {"a": f"{__name__}:agent"}}), Path("-"))
    encoder = PromptEncoder(MODEL, config.rollout)
    encoder.context = None  # No model runs, so the history may be longer than this model's context.
    runner = RolloutRunner(config, Broker("redis://", "unused"), encoder, [], print)

    async def roll_out(policy: RepeatingPolicy, route: str, turns: int) -> list[float]:
        meta, extra = SampleMeta(id="a", kind="train"), {"route": route, "turns": turns}
        trajectory = await runner.run(meta, Row(prompt="-", extra=extra), policy)
        assert len(trajectory.sample.branches) == 1 and not trajectory.error, trajectory.error
        return trajectory.sample.evidence["ms"]

    async def one_call(route: str, turns: int) -> float:
        times = await roll_out(policy := RepeatingPolicy(encoder), route, turns + MEASURED_TURNS)
        assert policy.longest_prompt >= TOKENS_A_TURN * (turns + MEASURED_TURNS - 1)
        return statistics.median(times[turns:])

    async def many_rollouts(count: int) -> float:
        policy, began = RepeatingPolicy(encoder, seconds=5), time.process_time()
        await asyncio.gather(*(roll_out(policy, "chat/completions", 5) for _ in range(count)))
        assert policy.most_waiting == count
        return 1000 * (time.process_time() - began) / (5 * count)

    async def all_rows() -> None:
        for route, turns in [*((route, TURNS) for route in ROUTES), ("chat/completions", 4 * TURNS)]:
            rounds = [(await one_call(route, turns), await encoding_all(encoder, route, turns)) for _ in range(REPEATS)]
            ours, theirs = zip(*rounds, strict=True)
            row(f"A call of `/v1/{route}` after {turns * TOKENS_A_TURN:,} tokens, ms", ours, "encoding it all", theirs)
        ours, theirs = zip(
            *[(await many_rollouts(1000), await many_rollouts(100)) for _ in range(REPEATS)], strict=True
        )
        row("CPU time for a call with 1,000 rollouts open, ms", ours, "100 rollouts", theirs)

    await race(all_rows(), runner.serve())


async def encoding_all(encoder: PromptEncoder, route: str, turns: int) -> float:
    """Return the time of a call to a bare server that renders and encodes the whole history, as chat servers do."""

    async def answer(request: web.BaseRequest) -> web.Response:
        messages = (await request.json())[ROUTES[route]]
        if len(messages) > 2 * turns:
            encoder.tokenizer.apply_chat_template(messages, tokenizer_kwargs={"verbose": False})
        return web.json_response({"content": REPLY})

    server = web.ServerRunner(web.Server(answer, access_log=None))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    times = await converse(f"http://127.0.0.1:{server.addresses[0][1]}", "-", route, turns + MEASURED_TURNS)
    await server.cleanup()
    return statistics.median(times[turns:])
