"""Writes the files of a release's folder in `tests/stored`, by running the project that is in that folder.

    python -m tests.stored.write tests/stored/2

Run this only for a version that has not been released. For the next version, copy the project to a new folder.
"""

import asyncio
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from infra.messages.codec import encode
from infra.messages.values import pack
from infra.settings.load import load_config
from infra.tasks import race
from rewardstream.status.report import status_of
from tests.stored.messages import MESSAGES, large_prompt
from tests.support.files import read_jsonl, step_lines, write_jsonl
from tests.support.parts import ROOT
from tests.support.processes import Commands, RedisServer, eventually
from tests.support.run import run_roles
from tests.support.vllm import made_up_probe
from trainer.batches.failures import TooManyFailures

PLACE = Path("/tmp/stored")
"""Where the project runs. The stored settings have this path in them."""
_RESULTS = ("out", "stopped", "store", "entries.msgpack", "probe.json", "scores.jsonl", "status.json", "step-3.json")


async def write_run(project, config):
    """Write `out/` and `store/` as a trainer leaves them that dies in step 3, while the first prompt is still out."""

    async def after_step_3():
        await eventually(lambda: len(step_lines(project)) == 3 and list(project.glob("store/*/000003-*.json")))
        await eventually((project / "out/checkpoints/000002").exists)
        await eventually(lambda: not (project / "out/journal/000002.msgpack").exists())
        (project / "status.json").write_text(json.dumps(await status_of(config), indent=2) + "\n")

    (project / "hold").touch()
    with mock.patch("socket.gethostname", lambda: "host"):
        await race(run_roles(config), after_step_3())
    (project / "hold").unlink()
    *earlier, last = read_jsonl(project / "out/metrics.jsonl")
    write_jsonl(project / "out/metrics.jsonl", earlier)
    (project / "step-3.json").write_text(json.dumps(last, indent=2) + "\n")
    (project / "out/trainer.lock").unlink()


async def write_stopped_run(project, config):
    """Write `stopped/`, the folder of a run whose reward has failed in the first evaluation."""
    with contextlib.suppress(TooManyFailures):
        await run_roles(config)
    shutil.rmtree(project / "stopped/weights")
    (project / "stopped/trainer.lock").unlink()


def write_results_of_commands(project):
    with Commands(project) as commands:
        commands.run("score", "out/archive/000001.jsonl", "--reward", "rewards.py:truth", "--out", "scores.jsonl")
        commands.run("rescore", "config.yaml", "--reward", "truth")
        commands.run("eval", "config.yaml")
        commands.run("eval", "config.yaml", "--model", "../1/model")


def write_messages(project):
    prompt, values = large_prompt()
    entries = {name: encode(message) for name, message in (MESSAGES | {"prompt": prompt}).items()}
    (project / "entries.msgpack").write_bytes(pack(entries | {"large values": values.packed}))
    made_up_probe(2).save(project)


def write(target):
    project = PLACE / target.name
    shutil.copytree(target.with_name("1") / "model", PLACE / "1/model")
    shutil.copytree(target, project, ignore=shutil.ignore_patterns(*_RESULTS))
    (project / "store").mkdir()
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder), "redis") as server:

        def config(*overrides):
            return load_config(project / "config.yaml", [f"redis.url={server.url}", *overrides])

        asyncio.run(write_run(project, config(f"trainer.weights_url={project}/store")))
        broken = config("run=stopped", f"output={project}/stopped", "rewards.letters.kwargs.broken=true")
        asyncio.run(write_stopped_run(project, broken))
    write_results_of_commands(project)
    write_messages(project)
    files = [path for path in project.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in files if bytes(ROOT) in path.read_bytes()] == [], "these have the checkout's path"
    shutil.rmtree(target)
    shutil.copytree(project, target, ignore=shutil.ignore_patterns("__pycache__"))


if __name__ == "__main__":
    PLACE.mkdir()
    try:
        write(Path(sys.argv[1]).absolute())
    finally:
        shutil.rmtree(PLACE)
