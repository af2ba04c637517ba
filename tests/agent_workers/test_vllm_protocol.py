"""Agent workers against stand-in servers, whose faults can be timed. test_vllm.py has the real server."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from agent_workers.backends import vllm_control
from infra import descriptors
from infra.coordination.device_sharing import GENERATE, TRAIN, grant_device
from infra.errors import RunError
from infra.messages.tokens import Tokens
from infra.messages.types import Progress, ScoreMessage
from infra.models.pretrained import ADAPTER_CONFIG
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.tasks import race
from infra.weights.store import open_weight_store
from tests.support.agents import add_prompt, published, serve, tokenizer_of
from tests.support.files import write_code, write_project
from tests.support.learning import batch_of
from tests.support.processes import eventually
from tests.support.vllm import FakeVllm, made_up_probe
from trainer.batches.groups import ScoredTrajectory
from trainer.lease import TrainerLease


class VllmRun:
    def __init__(self, redis, broker, lease, config):
        self.redis, self.broker, self.lease, self.config, self.prompts = redis, broker, lease, config, 0

    async def publish(self, version, adapter=False):
        with open_weight_store(self.config.output).writing(f"v{version}") as folder:
            made_up_probe(version).save(folder)
            if adapter:
                (folder / ADAPTER_CONFIG).touch()
        await self.lease.publish(Progress(policy_version=version, weights=f"v{version}"))

    def ask(self, version, prompts=1):
        for _ in range(prompts):
            add_prompt(self.redis, self.broker, self.prompts, version, prompt=f"{self.prompts}?")
            self.prompts += 1

    async def finish(self):
        await self.until(lambda: self.redis.client.xlen(self.broker.keys.trajectories) == 4 * self.prompts)
        done = published(self.redis, self.broker)
        assert [trajectory.error for trajectory in done] == [None] * len({t.meta.id for t in done})
        return done

    async def until(self, condition):
        await race(eventually(condition), *map(asyncio.shield, self.workers))


@pytest.fixture
def start(redis_server, run_name, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(vllm_control, "CHECK_SECONDS", 0.1)

    @contextlib.asynccontextmanager
    async def started(servers, *overrides, workers=1, **sections):
        rollout = {"backend": "vllm", "urls": [s.url for s in servers], "max_new_tokens": 40, "group_size": 4}
        config = load_config(write_project(tmp_path, tiny_model, rollout=rollout, **sections), overrides)
        async with Broker(redis_server.url, run_name) as broker, TrainerLease(broker) as lease:
            await broker.create_groups(broker.keys.training_groups(config.pools))
            run = VllmRun(redis_server, broker, lease, config)
            run.workers = [asyncio.create_task(serve(config, broker, asyncio.Event())) for _ in range(workers)]
            try:
                yield run
            finally:
                for worker in run.workers:
                    worker.cancel()
                    await asyncio.wait([worker])

    return started


def sampled(trajectory):
    tokens = Tokens.unpack(trajectory.tokens)
    assert tokens.log_probs.tolist() == [-token / 4 for token in tokens.ids[tokens.mask]]
    return tokens.ids[tokens.mask].tolist()


@pytest.mark.parametrize("adapter", [False, True])
async def test_each_replica_loads_each_version_once_and_requests_continue_after_an_update(start, adapter):
    async with FakeVllm(0.02) as a, FakeVllm(0.02) as b, start([a, b], "rollout.workers=3", workers=3) as run:
        await run.publish(0, adapter)
        run.ask(0, prompts=6)
        await run.until(lambda: len(a.requests) + len(b.requests) == 24)
        await asyncio.sleep(0.1)
        await run.publish(1, adapter)
        done = await run.finish()
        assert a.loads == b.loads == ["v0", "v1"] and a.version == b.version == "v1"
        assert len(a.requests) == len(b.requests)
        assert {request["model"] for request in a.requests} == ({"v0", "v1"} if adapter else {"served"})
        assert a.adapters == ["v1"] * adapter
        assert a.events.count("/reset_prefix_cache") == 2
    for trajectory in done:
        ids = sampled(trajectory)
        assert (len(ids), sorted(ids), set(ids), trajectory.meta.policy_version) == (40, ids, {11, 12}, 0)


def batch_from(trajectories, **settings):
    group = [
        ScoredTrajectory(t, ScoreMessage(meta=t.meta, pool="p", status="scored", reward=t.meta.index))
        for t in trajectories
    ]
    return batch_of([group], **settings)


async def test_a_reply_that_is_cut_keeps_its_last_token_and_is_flagged(start):
    async with FakeVllm(0) as server, start([server], "rollout.max_new_tokens=16") as run:
        await run.publish(0)
        run.ask(0)
        done = await run.finish()
    assert [(t.sample.stop_reason, t.sample.token_count) for t in done] == [("length", 16)] * 4
    [group] = batch_from(done)
    assert [sample.ids[sample.mask].tolist() for sample in group] == [[11] * 16] * 4
    assert batch_from(done, mask_truncated=True) == []


async def test_a_servers_sampled_ids_are_not_merged_in_the_next_prompt_or_the_batch(start, tmp_path, real_model):
    code = """
        async def twice(chat):
            await chat.generate()
            chat.add("user", "Again")
            await chat.generate()
    """
    write_code(tmp_path / "loops.py", code)
    tokenizer = tokenizer_of(real_model)
    reply, log_probs = [*tokenizer.convert_tokens_to_ids(["he", "llo"]), tokenizer.eos_token_id], [-1.0, -2.0, -3.0]
    assert len(tokenizer.encode("hello")) == 1

    class Spelling(FakeVllm):
        async def _complete(self, body):
            if "prompt_logprobs" in body:
                return await super()._complete(body)
            self.requests.append(body)
            choice = {"token_ids": reply, "logprobs": {"token_logprobs": log_probs}, "finish_reason": "stop"}
            return web.json_response({"choices": [choice]})

    async with Spelling() as server, start([server], f"model.name={real_model}", agents={"t": "loops.py:twice"}) as run:
        await run.publish(0)
        run.ask(0)
        done = await run.finish()
    first, second = server.requests[0]["prompt"], server.requests[-1]["prompt"]
    assert second[: len(first) + 3] == first + reply and done[0].sample.response == "hello"
    [[tokens, *_]] = batch_from(done)
    assert tokens.ids.tolist() == second + reply and tokens.log_probs.tolist() == log_probs * 2
    assert tokens.mask.nonzero()[0].tolist() == [len(prompt) + n for prompt in (first, second) for n in range(3)]


async def test_a_stop_string_is_found_across_an_update(start):
    async with FakeVllm(0.02) as server, start([server], "rollout.stop=fg") as run:
        await run.publish(0)
        run.ask(0)
        await run.until(lambda: len(server.requests) == 4)
        await asyncio.sleep(0.1)
        await run.publish(1)
        for trajectory in await run.finish():
            assert sampled(trajectory)[-2:] == [11, 12] and trajectory.sample.stop_reason == "stop"
            assert set(trajectory.sample.response) == {"f"}


async def test_a_replica_that_dies_loses_nothing_and_is_updated_before_it_is_used_again(start):
    async with FakeVllm() as a, contextlib.AsyncExitStack() as stack:
        b = await stack.enter_async_context(FakeVllm(0.05))
        async with start([a, b]) as run:
            await run.publish(0)
            run.ask(0, prompts=4)
            await run.until(lambda: len(b.requests) == 8)
            await stack.aclose()
            await run.finish()
            await run.publish(1)
            b.forget()
            await stack.enter_async_context(b)
            await run.until(lambda: a.version == b.version == "v1")
            b.forget()  # a restart that no request has noticed
            b.seconds_per_token, b.requests = 0.001, []
            run.ask(1, prompts=2)
            done = await run.finish()
    assert b.loads == ["v0", "v1", "v1"] and len(b.requests) == 4
    assert sorted(sampled(trajectory)[0] for trajectory in done[16:]) == [12] * 4 + [13] * 4


async def test_a_replica_that_hangs_loses_nothing(start, monkeypatch):
    monkeypatch.setattr(vllm_control, "RESPONSE_SECONDS", 1.0)
    async with FakeVllm() as a, FakeVllm(0.05) as b, start([a, b]) as run:
        await run.publish(0)
        run.ask(0, prompts=2)
        await run.until(lambda: len(b.requests) == 4)
        b.answering.clear()
        await run.finish()
        assert len(a.requests) == 8


@pytest.mark.slow
async def test_a_replica_that_hangs_in_a_load_loses_nothing(start, monkeypatch):
    monkeypatch.setattr(vllm_control, "RESPONSE_SECONDS", 1.0)
    async with FakeVllm() as a, FakeVllm() as b, start([a, b]) as run:
        b._load = lambda folder: asyncio.Future()
        await run.publish(0)
        run.ask(0, prompts=2)
        await run.finish()
        assert len(a.requests) == 8


@pytest.mark.slow
async def test_errors_for_all_are_an_outage_and_errors_for_one_prompt_fail_it(start):
    async with FakeVllm() as server, start([server]) as run:
        await run.publish(0)
        await run.until(lambda: server.version == "v0")
        server.refuses = lambda body: 500
        run.ask(0)
        await asyncio.sleep(2)
        server.refuses = lambda body: None
        await run.finish()
        server.refuses = lambda body: 500 if len(body["prompt"]) > 2 else None
        run.ask(0)
        await run.until(lambda: len(published(run.redis, run.broker)) == 8)
        assert all("answered 500" in trajectory.error for trajectory in published(run.redis, run.broker)[4:])
        server.refuses = lambda body: 500
        await run.publish(1)
        with pytest.raises(RunError, match=r"3 updates in a row have failed.*answered 500"):
            await run.workers[0]


async def test_a_conversation_stays_on_its_replica_and_within_the_servers_context(start, tmp_path):
    code = """
        async def talk(chat):
            while (await chat.generate(max_tokens=5)).text:
                chat.add("user", "a")
    """
    write_code(tmp_path / "loops.py", code)
    async with FakeVllm(context=30) as a, FakeVllm(0.02, 30) as b, start([a, b], agents={"t": "loops.py:talk"}) as run:
        b.loads.append("so that its tokens differ")
        await run.publish(0)
        run.ask(0, prompts=2)
        done = await run.finish()
    assert sorted(tuple(set(sampled(trajectory))) for trajectory in done) == [(11,)] * 4 + [(12,)] * 4
    assert {(len(Tokens.unpack(t.tokens).ids), t.sample.stop_reason) for t in done} == {(30, "length")}


@pytest.mark.parametrize(
    ("route", "status", "message"),
    [
        ("/collective_rpc", 500, "answered 500.*It must see .*v1 under that path"),
        ("/pause", 404, "answered 404.*VLLM_SERVER_DEV_MODE"),
        ("/v1/completions", 401, "answered 401.*rollout.api_key_env"),
    ],
)
async def test_a_refused_control_request_stops_the_run_with_advice(start, route, status, message):
    async with FakeVllm() as server, start([server]) as run:
        await run.publish(0)
        await run.until(lambda: server.version == "v0")
        server.statuses[route] = status
        await run.publish(1)
        with pytest.raises(RunError, match=f"{route} {message}"):
            await run.workers[0]


async def test_a_400_fails_its_sample_and_a_refused_key_stops_the_run(start):
    async with FakeVllm() as server, start([server]) as run:
        await run.publish(0)
        await run.until(lambda: server.version == "v0")
        server.refuses = lambda body: 400
        run.ask(0)
        await run.until(lambda: len(published(run.redis, run.broker)) == 4)
        assert all("answered 400" in trajectory.error for trajectory in published(run.redis, run.broker))
        server.refuses = lambda body: 403
        run.ask(0)
        with pytest.raises(RunError, match=r"answered 403.*rollout\.api_key_env"):
            await run.workers[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("ignores_loads", "still those of earlier weights"), ("raw_log_probs", "--logprobs-mode processed_logprobs")],
)
async def test_a_server_that_gives_other_log_probabilities_stops_the_run(start, fault, message):
    async with FakeVllm() as server, start([server], "rollout.temperature=0.7") as run:
        await run.publish(0)
        await run.until(lambda: server.version == "v0")
        setattr(server, fault, True)
        await run.publish(1)
        with pytest.raises(RunError, match=message):
            await run.workers[0]
        assert server.version != "v1"


async def test_in_colocate_mode_a_server_sleeps_while_another_role_has_the_device(start):
    async with FakeVllm() as server, start([server], "scoring.mode=colocate", "rollout.workers=2", workers=2) as run:
        for version in range(2):
            await run.publish(version)
            run.ask(version, prompts=4)
            await run.until(lambda: server.asleep)
            await asyncio.sleep(0.3)
            assert len(server.loads) == version
            await grant_device(run.broker, GENERATE)
            await run.finish()
            await grant_device(run.broker, TRAIN)
            assert server.asleep
        assert server.loads == ["v0", "v1"]


async def test_a_server_that_restarts_while_the_trainer_has_the_device_is_put_to_sleep(start):
    async with FakeVllm() as server, start([server], "scoring.mode=colocate") as run:
        await run.publish(0)
        await grant_device(run.broker, TRAIN)
        await run.until(lambda: server.asleep)
        server.forget()
        await run.until(lambda: server.asleep)
        assert server.loads == []


async def test_a_paused_server_still_sleeps_when_the_device_goes_to_the_trainer(start):
    async with FakeVllm() as server, start([server], "scoring.mode=colocate") as run:
        await run.publish(0)
        await grant_device(run.broker, GENERATE)
        await run.until(lambda: server.version == "v0")
        server.statuses["/weight_info"], server.paused = 503, True  # so that no check resumes it
        await grant_device(run.broker, TRAIN)
        assert server.asleep


async def test_requests_that_a_paused_server_refuses_fail_no_sample(start):
    async with FakeVllm(0) as server, start([server]) as run:
        await run.publish(0)
        await run.until(lambda: server.version == "v0")
        server.refuses_while_paused = server.paused = True
        run.ask(0)
        await run.until(lambda: server.events.count("/v1/completions") > 1 + 4 * 2)
        await run.publish(1)
        assert [sampled(trajectory) for trajectory in await run.finish()] == [[12] * 40] * 4


async def test_requests_beyond_the_limit_on_open_files_wait_and_none_is_sent_twice(start, monkeypatch, caplog):
    monkeypatch.setattr(descriptors, "limit", lambda: 8)
    async with FakeVllm(0.002) as server, start([server]) as run:
        await run.publish(0)
        run.ask(0, prompts=4)
        await run.finish()
    assert len(server.requests) == 16 and "too many open files: this process may have 8" in caplog.text
