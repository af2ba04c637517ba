"""Launching vLLM beside other models on a GPU. The commands are real, and the server is a stand-in."""

import asyncio
import os
import signal
import sys
from itertools import pairwise

import pytest

from infra.coordination.device_sharing import GENERATE, TRAIN, grant_device
from infra.coordination.lock import locked
from infra.coordination.replica_name import replica_name
from infra.streams.broker import Broker
from rewardstream.configs import config_of
from rewardstream.launcher.handover import CommandConfig
from rewardstream.launcher.model_servers import launch_policy, start_servers, until_healthy
from rewardstream.launcher.supervisor import ChildProgram, Supervisor
from rewardstream.run.command import _LocalRun
from tests.support.files import write_code
from tests.support.processes import eventually

MODEL = {"use": "model", "kwargs": {"name": "m"}}
JUDGE = {"use": "judge", "server": {"model": "j", "replicas": 1, "command": [sys.executable]}}
STREAM, COLOCATE = {"mode": "stream"}, {"mode": "colocate"}


def config_with(model, rollout=(), reward="math", **sections):
    rollout = {"backend": "vllm", "command": [sys.executable], **dict(rollout)}
    base = {"model": {"name": str(model)}, "rewards": {"r": reward}, "trainer": {"steps": 1}}
    return config_of({**base, "rollout": rollout, **sections})


class RecordingSupervisor:
    """A supervisor that records the commands and starts nothing."""

    def __init__(self):
        self.commands = []
        self.configs = {}

    def start(self, name, command, environment, **options):
        self.commands.append(command)
        return ChildProgram(name, command, environment)

    def start_role(self, role, config, environment, options=()):
        self.configs[role] = config
        child = ChildProgram(role, [], environment)
        child.ready.set()
        return child

    def show(self, line):
        pass

    def watch(self, work):
        work.close()


async def values_of(flag, config, monkeypatch):
    """Return the flag's value for each replica that would be launched. The policy's replicas come last."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("rewardstream.launcher.model_servers.until_healthy", lambda *_: asyncio.sleep(0))
    await start_servers(config, recorder := RecordingSupervisor())
    launch_policy(config, recorder, {}, Broker("redis://unused", "unused"))
    return [dict(pairwise(command)).get(flag) for command in recorder.commands]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, ["0.3"]),
        ({"trainer": {"steps": 1, "lora": {}}}, ["0.45"]),
        ({"scoring": COLOCATE}, ["0.8"]),
        ({"reward": MODEL}, ["0.8"]),
        ({"rollout": {"devices": [1]}}, [None]),
        ({"rollout": {"devices": [1]}, "scoring": COLOCATE}, [None]),
        ({"rollout": {"devices": "cpu"}}, [None]),
        ({"rollout": {"devices": [0, 1], "replicas": 2}}, ["0.3", None]),
        ({"rollout": {"devices": [0, 1]}}, ["0.3"]),
        ({"rollout": {"devices": [1], "replicas": 2}}, ["0.45", "0.45"]),
        ({"rollout": {"devices": [1]}, "reward": MODEL, "scoring": {**STREAM, "devices": [1]}}, ["0.8"]),
        ({"rollout": {"replicas": 2}, "reward": JUDGE, "scoring": STREAM}, ["0.2"] * 3),
        ({"rollout": {"backend": "transformers"}, "reward": JUDGE, "scoring": STREAM}, ["0.3"]),
        ({"reward": JUDGE, "trainer": None}, [None]),
        ({"rollout": {"args": "--gpu-memory-utilization 0.5"}}, ["0.5"]),
        ({"rollout": {"args": "--gpu_memory_utilization=0.5"}}, [None]),
        ({"rollout": {"args": "--kv-cache-memory-bytes 4G"}}, [None]),
    ],
)
async def test_a_replica_leaves_memory_for_whatever_shares_its_gpu(options, shares, tiny_model, monkeypatch):
    assert await values_of("--gpu-memory-utilization", config_with(tiny_model, **options), monkeypatch) == shares


@pytest.mark.parametrize(
    ("rollout", "length"),
    [({}, "auto"), ({"max_length": 99}, "99"), ({"command": [sys.executable, "--max-model-len", "7"]}, "7")],
)
async def test_the_context_length_is_automatic_unless_the_user_sets_it(rollout, length, tiny_model, monkeypatch):
    assert await values_of("--max-model-len", config_with(tiny_model, rollout), monkeypatch) == [length]


async def test_agent_workers_get_the_urls_of_the_launched_servers(tiny_model, monkeypatch):
    for module in ("launcher.model_servers", "run.command"):
        monkeypatch.setattr(f"rewardstream.{module}.until_healthy", lambda *_: asyncio.sleep(0))
    agents = {"a": {"use": "user", "server": JUDGE["server"]}}
    config = config_with(tiny_model, {"urls": []}, agents=agents, scoring=STREAM)
    supervisor = RecordingSupervisor()
    run = _LocalRun(CommandConfig(config), Broker("redis://unused", "unused"), supervisor)
    await run._start_agent_workers(await start_servers(config, supervisor))

    handed = supervisor.configs["agent-worker"]
    launched = [[f"http://127.0.0.1:{dict(pairwise(command))['--port']}"] for command in supervisor.commands]
    assert [handed.agents["a"].server.urls, handed.rollout.urls] == launched


async def test_in_colocate_mode_a_replica_restarts_only_while_generation_has_the_device(
    redis_server, run_name, tiny_model, tmp_path
):
    code = """
        import http.server, os, pathlib, sys

        here = pathlib.Path(__file__).parent

        def note(event):
            with open(here / "events", "a") as file:
                print(event, file=file)

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(503 if (here / "loading").exists() else 200)
                self.end_headers()

            def do_POST(self):
                note(self.path)
                self.do_GET()

        (here / "pid").write_text(str(os.getpid()))
        note("start")
        http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
    """
    rollout = {"command": [sys.executable, str(write_code(tmp_path / "serve.py", code))]}
    config = config_with(tiny_model, rollout, scoring=COLOCATE, trainer={"steps": 1, "weights_url": str(tmp_path)})

    def events():
        return (tmp_path / "events").read_text().split()

    async with Broker(redis_server.url, run_name) as broker, Supervisor(print) as supervisor:
        await until_healthy(urls := launch_policy(config, supervisor, {}, broker), supervisor)
        await grant_device(broker, TRAIN)
        (tmp_path / "loading").touch()
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        await asyncio.sleep(0.5)
        assert events() == ["start"]
        await grant_device(broker, GENERATE)
        await eventually(lambda: events() == ["start"] * 2)
        training = asyncio.create_task(grant_device(broker, TRAIN))
        assert not (await asyncio.wait([training], timeout=0.3))[0], "the trainer waits while the replica loads"
        async with locked(broker, broker.keys.replica(replica_name(urls[0], config))):
            (tmp_path / "loading").unlink()
            assert not (await asyncio.wait([training], timeout=1))[0], "a replica that a worker updates stays awake"
        await training
        assert events() == ["start", "start", "/sleep?level=1"]
