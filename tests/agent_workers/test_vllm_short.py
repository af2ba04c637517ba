"""One real vLLM server, launched as `run` launches it, with a tiny model whose weights really change."""

import asyncio
import contextlib
import json
import threading

import aiohttp
import pytest
import torch
import transformers

from agent_workers.backends.vllm_control import VllmControl
from infra.coordination.device_sharing import GENERATE, TRAIN, grant_device
from infra.errors import RunError
from infra.messages.tokens import Tokens
from infra.messages.types import Progress
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream.launcher.model_servers import launch_policy, until_healthy
from rewardstream.launcher.supervisor import Supervisor
from tests.agent_workers.test_vllm_protocol import VllmRun, batch_from
from tests.support.agents import serve
from tests.support.files import write_code, write_project
from tests.support.models import VOCABULARY, make_tokenizer
from tests.support.parts import peer_command
from tests.support.training import publish
from tests.support.vllm import FakeVllm
from trainer.engine.model import TrainedModel
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.settings import EngineSettings
from trainer.lease import TrainerLease

pytestmark = [pytest.mark.vllm_short, pytest.mark.timeout(600)]

LORA = "trainer.lora.rank=8"
TEMPERATURE = 0.7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """vLLM needs attention heads of 32 at least. The output matrix is tied, which a reload once got wrong."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": VOCABULARY, "eos_token_id": 0, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **ids, initializer_range=0.1, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    """The config has vLLM and the trainer on one device, so the server gets the flags for that too."""
    rollout = {"backend": "vllm", "command": peer_command("TEST_VLLM"), "max_length": 256}
    config = load_config(write_project(tmp_path_factory.mktemp("launch"), model, rollout=rollout), [LORA])
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()

    async def launch():
        supervisor = await stack.enter_async_context(Supervisor(print))
        urls = launch_policy(config, supervisor, {}, Broker("redis://unused", "unused"))
        await race(until_healthy(urls, supervisor), supervisor.failure())
        return urls[0]

    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield asyncio.run_coroutine_threadsafe(launch(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


class VllmTraining(VllmRun):
    """The real trainer's model and a real agent worker, a step at a time."""

    async def publish(self, version):
        self.publication_id = publish(self.state, self.config.output, version).name
        await self.lease.publish(Progress(policy_version=version, weights=self.publication_id))

    async def sample(self, version):
        self.ask(version)
        if self.config.mode.colocate:
            await grant_device(self.broker, GENERATE)
        group = (await self.finish())[-4:]
        await grant_device(self.broker, TRAIN)
        return group

    def learn(self, version, group, rate):
        """Returns the mean distance between the server's log-probabilities and the trainer's before the step."""
        settings = self.config.trainer.model_copy(update={"learning_rate": rate})
        return self.state.update(version + 1, batch_from(group), settings, 12).metrics["log_prob_gap"]


@pytest.fixture
def train(url, model, redis_server, run_name, tmp_path):
    @contextlib.asynccontextmanager
    async def started(*overrides):
        rollout = {"backend": "vllm", "urls": [url], "max_new_tokens": 12, "group_size": 4, "temperature": TEMPERATURE}
        config = load_config(write_project(tmp_path, model, rollout=rollout), overrides)
        async with Broker(redis_server.url, run_name) as broker, TrainerLease(broker) as lease:
            await broker.create_groups(broker.keys.training_groups(config.pools))
            run = VllmTraining(redis_server, broker, lease, config)
            run.state = TrainedModel(EngineSettings.of(config, None), Ranks())
            run.workers = [asyncio.create_task(serve(config, broker, asyncio.Event()))]
            try:
                await run.publish(0)
                yield run
            finally:
                run.workers[0].cancel()
                await asyncio.wait(run.workers)

    return started


@torch.no_grad()
def gap_to_the_untrained(model, group):
    untrained, gaps = transformers.AutoModelForCausalLM.from_pretrained(model), []
    for tokens in (Tokens.unpack(trajectory.tokens) for trajectory in group):
        ids = torch.tensor(tokens.ids, dtype=torch.long)
        every = (untrained(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        gaps.append(every[torch.tensor(tokens.mask[1:])] - torch.tensor(tokens.log_probs))
    return torch.cat(gaps).abs().mean().item()


async def assert_it_follows_the_trainer(run, model):
    for version in range(3):
        group = await run.sample(version)
        moved = gap_to_the_untrained(model, group)
        assert moved > 0.05 if version else moved < 1e-4
        assert run.learn(version, group, 3e-3) < 1e-4
        await run.publish(version + 1)


async def test_the_server_follows_the_trainers_weights(train, model):
    async with train() as run:
        await assert_it_follows_the_trainer(run, model)
        await run.sample(3)


async def test_the_server_follows_the_trainers_adapter_in_colocate_mode(train, model):
    async with train() as run:  # an adapter needs the untrained weights under it
        await run.sample(0)
        await run.broker.call("DEL", run.broker.keys.trajectories, run.broker.keys.progress)
    async with train(LORA, "scoring.mode=colocate") as run:
        await assert_it_follows_the_trainer(run, model)


async def test_an_agent_behind_the_gateway_is_trained_on_what_the_server_sampled(train, tmp_path):
    code = """
        from tests.support.gateway import anthropic_client, assistant, openai_client, user

        async def agent(chat):
            async with openai_client(chat) as client, anthropic_client(chat) as other:
                first = await client.responses.create(model="m", input="a?")
                messages = [user("a?"), assistant(first.output_text), user("b?")]
                await client.chat.completions.create(model="m", messages=messages, stop=["c", "d"])
                async with other.messages.stream(model="m", messages=[user("c?")], max_tokens=5) as stream:
                    await stream.until_done()
    """
    write_code(tmp_path / "on_vllm.py", code)
    async with train(f"agents.mine={tmp_path}/on_vllm.py:agent") as run:
        for version in range(2):
            group = await run.sample(version)
            assert [len(trajectory.sample.branches) for trajectory in group] == [2] * 4
            assert run.learn(version, group, 3e-3) < 1e-4
            await run.publish(version + 1)


async def test_a_server_that_has_not_reloaded_is_caught(train, monkeypatch):
    async with train() as run:
        run.learn(0, await run.sample(0), 1e-5)
        monkeypatch.setattr(VllmControl, "reload_weights", lambda self, folder: asyncio.sleep(0))
        await run.publish(1)
        with pytest.raises(RunError, match="still those of earlier weights"):
            await run.workers[0]


async def observe(url, weights, adapter):
    """Drives a server through every route that the product uses, and returns what the product reads of the replies."""
    seen = []
    async with aiohttp.ClientSession(url) as session:

        async def ask(path, body=None, method="POST"):
            async with session.request(method, path, json=body) as response:
                seen.append((path, response.status, is_json := response.content_type == "application/json"))
                return await response.json() if is_json else None

        async def note_state():
            listed = (await ask("/v1/models", method="GET"))["data"]
            seen.append([(m["id"], True) if m["parent"] else m["max_model_len"] for m in listed])
            seen.append([await ask(path, method="GET") for path in ("/weight_info", "/is_sleeping")])
            return listed[0]["id"]

        async def generate(name, tokens):
            body = {"model": name, "prompt": [6, 7], "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
            [choice] = (await ask("/v1/completions", body | {"return_token_ids": True}))["choices"]
            seen.append((choice["finish_reason"], len(choice["token_ids"]) == tokens))
            assert len(choice["token_ids"]) == len(choice["logprobs"]["token_logprobs"])

        await ask("/update_weight_version", {"new_version": "mine"})
        base = await note_state()
        await generate(base, 3)
        await ask("/v1/completions", {"model": "nobody", "prompt": [6]})
        interrupted = asyncio.create_task(generate(base, 250))
        while not interrupted.done():  # a pause that comes before the request would only hold it up
            for path in ("/resume", "/pause?mode=abort"):
                async with session.post(path):
                    await asyncio.wait([interrupted], timeout=0.05)
        await interrupted
        await note_state()
        await ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}})
        await ask("/v1/load_lora_adapter", {"lora_name": "extra", "lora_path": str(adapter)})
        seen.append(await ask("/reset_prefix_cache?reset_running_requests=true"))
        await ask("/resume")
        await note_state()
        ids = json.loads((adapter / "probe.json").read_text())["passages"][1]
        body = {"model": "extra", "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0, "logprobs": 0, "top_k": 1}
        [choice] = (await ask("/v1/completions", body))["choices"]
        seen.append(
            [options and {t: round(options[t]["logprob"], 1) for t in options} for options in choice["prompt_logprobs"]]
        )
        seen.append(choice["logprobs"]["token_logprobs"])
        await ask("/v1/unload_lora_adapter", {"lora_name": "extra"})
        for path in ("/sleep?level=1", "/sleep?level=1", "/wake_up", "/pause?mode=abort", "/wake_up"):
            await ask(path)
            await note_state()
    return seen


async def test_the_stand_in_answers_as_the_real_server_does(url, train, model, tmp_path):
    async with train() as run:  # which leaves the server awake, and without an adapter
        await run.sample(0)
    with_lora = load_config(run.config.path, [LORA])
    adapter = publish(TrainedModel(EngineSettings.of(with_lora, None), Ranks()), run.config.output, 0)
    folders = run.config.output / "weights" / run.publication_id, adapter
    async with FakeVllm(context=256) as fake:
        assert await observe(fake.url, *folders) == await observe(url, *folders)
