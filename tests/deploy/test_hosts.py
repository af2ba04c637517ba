"""What differs between the places that a run is deployed to: their Redis, and how they stop and restart a role."""

import asyncio
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from infra.coordination.device_sharing import _run_script
from infra.errors import INTERRUPTED
from infra.messages.codec import encode
from infra.messages.types import Progress
from infra.serving.quota import Quota
from infra.serving.waits import WaitTracker
from infra.settings.load import load_config
from infra.settings.schema import ServerSettings
from infra.streams.keys import Keys
from rewardstream.configs import config_of
from rewardstream.launcher.redis_server import connected
from rewardstream.offline.jobs import EVAL, JobQueue
from rewardstream.status.snapshot import take_snapshot
from tests.support.files import write_project
from tests.support.parts import ROOT, missing, program
from tests.support.processes import RedisServer, wait_for
from tests.support.sharing import SharedPool, samples
from trainer.lease import TrainerLease


@pytest.mark.parametrize("has_another", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_a_redis_6_on_path_is_passed_over(tmp_path, monkeypatch, has_another):
    old = Path(os.environ.get("TEST_REDIS_6") or missing("the path of a Redis 6.2 server in TEST_REDIS_6"))
    (tmp_path / "redis-server").write_text("It is not a program.")
    (tmp_path / "redis-server").chmod(0o755)
    folders = [old.parent, tmp_path, *[Path(program("redis-server")).parent] * has_another]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    shown = []
    async with connected(config_of({}), None, shown.append) as (broker, _):
        assert await broker.call("PING") == b"PONG"
    assert "has version 6.2" in shown[0] and "does not run" in shown[1]
    assert ["using fakeredis" in line for line in shown[2:]] == [True] * (not has_another)


@pytest.mark.parametrize("refusal", ["by an ACL", "as unknown"])
async def test_everything_works_on_a_redis_that_refuses_time(tmp_path, refusal):
    server = RedisServer(tmp_path, "redis")
    if refusal == "as unknown":
        server._command[1:1] = ["--rename-command", "TIME", ""]
    with server:
        if refusal == "by an ACL":
            server.client.execute_command("ACL SETUSER default -time")
        async with SharedPool(server, "run", tmp_path) as pool:
            await pool.start_workers(reward := pool.reward("waits"))
            assert await pool.score(pool.client(), samples("a", 1)) == [1]
            [stage] = (await take_snapshot(config_of({"run": "run", "rewards": {"r": reward}}), pool.broker)).stages
            assert len(stage.workers) == 1
            assert (await _run_script(pool.broker, "renew", "owner", "holder")).holders == 1
            limited = ServerSettings(model="m", urls=["http://127.0.0.1:1"], requests_per_minute=60)
            async with Quota(limited, pool.broker, WaitTracker(), 30).request(1):
                assert server.client.keys("rs:quota:*:requests")


async def test_a_client_sends_its_samples_again_after_a_fresh_start(any_server, run_name, tmp_path, monkeypatch):
    monkeypatch.setattr("producers.clients.connection._CHECK_SECONDS", 0.05)
    async with SharedPool(any_server, run_name, tmp_path) as pool:
        scoring = pool.score(pool.client(), samples("a", 2))
        while not any_server.client.xlen(pool.keys.trajectories):
            await asyncio.sleep(0.01)
        async with TrainerLease(pool.broker) as lease:
            await lease.empty_redis([])
        await pool.start_workers(pool.reward("waits"))
        assert await scoring == [1, 1]


def catches_sigterm(process):
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.slow
def test_the_kubernetes_jobs_fail_when_evicted_and_succeed_when_done(commands, tmp_path, tiny_model, own_redis_server):
    """The trainer also starts with --fresh, over a job that was left from an earlier run."""
    redis, manifests = own_redis_server, YAML(typ="safe").load_all(ROOT / "deploy/kubernetes/run.yaml")
    containers = [each for job in manifests for each in job["spec"]["template"]["spec"]["containers"]]
    words = {each["name"]: each["command"][1:] for each in containers}
    queue = JobQueue(load_config(write_project(tmp_path, tiny_model, redis={"url": redis.url}, trainer={"steps": 1})))
    queue.add(EVAL, 7)

    def evict(name, is_up, *options):
        pod = commands.start(*words[name], *options)
        wait_for(lambda: is_up(pod))
        pod.terminate()
        assert pod.wait(120) == INTERRUPTED, pod.log.read_text()

    evict("producer", catches_sigterm)
    evict("agent-workers", catches_sigterm)
    evict("trainer", lambda _: not list(queue.describe_all()), "--fresh")
    evict("jobs", lambda _: queue.has_a_worker())

    # All roles but the job worker get their exit status in one place, so the quickest of them stands for the others.
    redis.client.xadd(Keys("tiny").progress, encode(Progress(policy_version=1, phase="done")))
    pods = [commands.start(*words["jobs"]), commands.start("reward-worker", "--fail-on-signal", "config.yaml")]
    assert [pod.wait(120) for pod in pods] == [0, 0], [pod.log.read_text() for pod in pods]


@pytest.mark.slow
def test_run_with_fresh_stops_the_job_under_way_and_deletes_the_others(
    commands, tmp_path, tiny_model, own_redis_server
):
    path = write_project(tmp_path, tiny_model, redis={"url": own_redis_server.url})
    queue = JobQueue(load_config(path))
    first, _ = (queue.add(EVAL, step) for step in (0, 0))
    worker = commands.start("jobs", "work", "config.yaml")
    wait_for(lambda: any("eval" in each.cmdline() for each in psutil.Process(worker.pid).children(recursive=True)))
    assert queue.describe(first)["status"] == "started"
    commands.run("run", "config.yaml", "--fresh", "data.train=missing.jsonl", status=2)
    wait_for(lambda: not psutil.Process(worker.pid).children(), 10)
    assert list(queue.describe_all()) == [] and worker.poll() is None
