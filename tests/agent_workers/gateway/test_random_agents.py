"""Random agents behind the real gateway, with a real sampler and the real trainer."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import aiohttp
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_workers.backends.sampler import Sampler
from infra.messages.tokens import Tokens
from infra.models.chat import PromptEncoder
from infra.settings.schema import RolloutSettings
from tests.support.agents import SAMPLE_META
from tests.support.files import step_lines, write_code
from tests.support.gateway import assert_has_each_call_once, assistant, gateway, user
from tests.support.gradients import Rollout, per_call_log_probs, trainer_and_plain_gradients
from tests.support.learning import TEMPERATURE, distance
from tests.support.models import make_model
from tests.support.run import InProcessRun

ROLLOUT = {"max_new_tokens": 4, "temperature": TEMPERATURE}
TEXT = st.text("abc1", min_size=1, max_size=3) | st.just("abc " * 40)
MOVES = ["continue", "edit", "compact", "go back", "sub-agent", "parallel", "retry", "prefill", "stop"]
PLANS = st.lists(st.tuples(st.sampled_from(MOVES), TEXT, st.integers(0, 20)), min_size=1, max_size=7)


class RandomAgent:
    """An agent that follows a plan of moves. `got` has each request's messages and reply, without the retries."""

    def __init__(self, plan):
        self.plan, self.got = plan, []

    async def __call__(self, chat):
        self._url = f"{chat.base_url}/chat/completions"
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {chat.api_key}"}) as self._session:
            messages = [{"role": "system", "content": "hh"}]
            for move, text, number in self.plan:
                messages = await self._make(move, messages, text, number)

    async def _make(self, move, messages, text, number):
        place, options = number % len(messages), {}
        if move == "edit":
            messages = [*messages[:place], messages[place] | {"content": text}, *messages[place + 1 :]]
        elif move == "compact":
            messages = [messages[0], user("d" + await self._ask([*messages, user("e?")]))]
        elif move == "go back":
            messages = messages[: place + 1]
        elif move == "sub-agent":
            text += await self._ask([{"role": "system", "content": "gg"}, user(text)])
        elif move == "stop":
            options = {"stop": list("abcd")}
        messages = [*messages, user(text)]
        if move == "prefill":
            return [*messages, assistant("f" + await self._ask([*messages, assistant("f")]))]
        count = 3 if move == "parallel" else 1
        replies = await asyncio.gather(*(self._ask(messages, **options) for _ in range(count)))
        if move == "retry":
            assert await self._ask(messages, is_retry=True) == replies[0]
        return [*messages, assistant(replies[number % count])]

    async def _ask(self, messages, is_retry=False, **options):
        body, headers = {"model": "m", "messages": messages, **options}, {"x-stainless-retry-count": str(int(is_retry))}
        async with self._session.post(self._url, data=json.dumps(body), headers=headers) as response:
            reply = (await response.json())["choices"][0]["message"]["content"] or ""
        if not is_retry:
            self.got.append((messages, reply))
        return reply


@pytest.fixture(scope="module")
def encoder(tiny_model):
    return PromptEncoder(str(tiny_model), RolloutSettings(**ROLLOUT))


@settings(max_examples=20)
@given(plans=st.lists(PLANS, min_size=1, max_size=2), budget=st.sampled_from([16, 4096]))
@pytest.mark.slow
def test_each_sampled_token_is_trained_on_once_in_its_true_context(tiny_model, encoder, plans, budget):
    model = make_model()
    sampler = Sampler(model, encoder.tokenizer, RolloutSettings(**ROLLOUT))

    async def roll_out(number, plan):
        agent, calls = RandomAgent(plan), []

        async def policy(request):
            await asyncio.sleep(request.seed % 3 / 1000)  # Parallel requests end in another order than they began.
            [[(_, completion)]] = sampler.generate([request])
            calls.append((list(request.prompt), completion.ids))
            return completion

        async with gateway(tiny_model, encoder, rollout=ROLLOUT) as run:
            trajectory = await run(agent, policy, replace(SAMPLE_META, id=f"g.{number}"))
        assert_has_each_call_once(trajectory, calls)
        # The model has seen what the agent sent. Only a stop string's tokens may be in the ids alone.
        if all(move != "stop" for move, *_ in plan):
            sent = Counter("".join(message["content"] for message in messages) for messages, _ in agent.got)
            assert Counter(encoder.tokenizer.decode(ids, skip_special_tokens=True) for ids, _ in calls) == sent
        assert len(calls) == len(agent.got)
        return Rollout(Tokens.unpack(trajectory.tokens), calls, 1.0 - 1.5 * number)

    rollouts = [asyncio.run(roll_out(number, plan)) for number, plan in enumerate(plans)]
    for tokens, calls, _ in rollouts:
        assert torch.allclose(torch.tensor(tokens.log_probs), per_call_log_probs(model, calls), atol=2e-4)
    assert distance(*trainer_and_plain_gradients(model, rollouts, micro_batch_tokens=budget)) < 2e-4


@pytest.mark.slow
async def test_one_worker_carries_a_thousand_open_rollouts(tmp_path, tiny_model, redis_server, run_name):
    code = """
        import asyncio, aiohttp
        from infra import descriptors

        descriptors.raise_limit()
        EVERYONE = asyncio.Barrier(1000)

        async def agent(chat):
            messages = chat.messages
            async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {chat.api_key}"}) as session:
                for _ in range(2):
                    await EVERYONE.wait()
                    body = {"model": "m", "messages": messages}
                    async with session.post(f"{chat.base_url}/chat/completions", json=body) as response:
                        messages += [(await response.json())["choices"][0]["message"], {"role": "user", "content": "b"}]
            chat.evidence["replies"] = [message["content"] or "" for message in messages[1::2]]
    """
    write_code(tmp_path / "thousand.py", code)
    run = InProcessRun(tmp_path, tiny_model, redis_server, run_name)
    rollout = {"group_size": 250, "max_new_tokens": 4, "concurrency": 1000, "batch_size": 1000}
    run.configure(range(4), "trainer.steps=1", agents={"many": "thousand.py:agent"}, rollout=rollout)
    await run.train()
    rows = run.archive(1)
    assert len(rows) == 1000 and step_lines(tmp_path)[0]["log_prob_gap"] < 1e-4
    assert all(row["evidence"]["replies"] == [m["content"] for m in row["messages"][1::2]] for row in rows)
