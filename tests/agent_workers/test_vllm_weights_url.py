"""A real vLLM that sees only the agent workers' cache, and gets its weights through a real S3 server."""

import asyncio

import pytest

from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream.launcher.model_servers import launch_policy, until_healthy
from rewardstream.launcher.supervisor import Supervisor
from tests.agent_workers.test_vllm_short import LORA, model  # noqa: F401
from tests.support.agents import serve
from tests.support.files import step_lines, write_project
from tests.support.parts import peer_command, program
from tests.support.processes import eventually
from tests.support.run import run_roles
from tests.support.s3 import BUCKET

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

STEPS = 8


async def test_workers_that_share_a_replica_keep_it_on_the_trainers_weights(
    model,  # noqa: F811
    s3,
    redis_server,
    run_name,
    tmp_path,
    caplog,
):
    """The trainer's folder is hidden from the server. A second worker joins late. The run with an adapter is first."""
    (hidden := tmp_path / "trainer").mkdir()
    blind = [program("bwrap"), "--dev-bind", "/", "/", "--tmpfs", str(hidden), "--die-with-parent"]
    rollout = {"backend": "vllm", "command": [*blind, *peer_command("TEST_VLLM")], "max_length": 256}
    rollout |= {"group_size": 4, "max_new_tokens": 8, "devices": ["cpu"]}
    trainer = {"steps": STEPS, "groups_per_step": 4, "learning_rate": 3e-3, "max_staleness": 0}
    trainer |= {"weights_url": s3.url(f"{BUCKET}/vllm"), "weights_cache": "cache"}
    path = write_project(hidden, model, rollout=rollout, trainer=trainer, redis={"url": redis_server.url})
    caplog.set_level("INFO", "infra.weights")
    caplog.set_level("INFO", "agent_workers")

    async def train(url, name, *overrides):
        shared = [f"run={run_name}-{name}", f"rollout.urls=[{url}]", *overrides]
        config = load_config(path, [*shared, f"output={hidden}/{name}/out"])
        apart = load_config(path, [*shared, f"output={tmp_path}/none", f"trainer.weights_cache={tmp_path}/workers"])

        async def join_late():
            await eventually(lambda: len(step_lines(hidden / name)) >= 3, 300)
            async with Broker(redis_server.url, apart.run) as broker:
                await serve(apart, broker, asyncio.Event())

        caplog.clear()
        await race(run_roles(config, worker_config=apart), join_late())
        lines = step_lines(hidden / name)
        assert [(line["samples/trained"], line["updates/made"]) for line in lines] == [(16, 1)] * STEPS
        assert max(line["log_prob_gap"] for line in lines) < 1e-4
        assert caplog.text.count("downloaded") == caplog.text.count("serves version") == STEPS + 1

    async def train_both(url):
        await until_healthy([url], supervisor)
        await train(url, "adapter", LORA)
        await train(url, "whole")

    async with Supervisor(print) as supervisor:
        [url] = launch_policy(load_config(path, [LORA]), supervisor, {}, Broker("redis://unused", "unused"))
        await race(train_both(url), supervisor.failure())
    assert not (tmp_path / "none").exists()
