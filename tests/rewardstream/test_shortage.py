"""A Redis that lacks memory or disk. `status` and `run` name the cause and a size, with which the run then goes on."""

import asyncio
import random
import re
from pathlib import Path

import psutil
import pytest

from infra.settings.load import load_config
from infra.tasks import gather_or_cancel
from rewardstream.status.report import status_of
from tests.support.files import step_lines, write_project
from tests.support.parts import program
from tests.support.processes import Commands, wait_for
from tests.support.run import InProcessRun

MIB = 2**20
LARGE_TESTS = [{"ground_truth": random.Random(n).randbytes(2 * MIB).hex()} for n in range(8)]
MANY_COLUMNS = [{f"column {n}": "a" * 4000 for n in range(120)}] * 8


async def shortage_of(config):
    """Wait until `status` reports a shortage, and return the status."""
    while not (status := await status_of(config))["shortage"]:
        await asyncio.sleep(0.1)
    return status


@pytest.mark.parametrize(
    "rows", [pytest.param(LARGE_TESTS, id="prompts"), pytest.param(MANY_COLUMNS, id="samples", marks=pytest.mark.slow)]
)
@pytest.mark.slow
async def test_a_step_larger_than_maxmemory_goes_on_with_the_size_that_status_names(
    tmp_path, tiny_model, own_redis_server, run_name, rows
):
    run, client = InProcessRun(tmp_path, tiny_model, own_redis_server, run_name), own_redis_server.client
    run.configure(rows, "trainer.steps=1", "trainer.groups_per_step=8")
    client.config_set("maxmemory", "10mb")

    async def follow_the_advice():
        status = await shortage_of(run.config)
        assert re.search(
            r"is full.* maxmemory is 10 MiB, and the run needs about \d+ MiB, since 8 groups", status["verdict"]
        )
        assert status["shortage"]["of"] == "memory" and not step_lines(tmp_path)
        client.execute_command(re.search("`(.*)`", status["verdict"])[1])
        needed.append(status["shortage"]["needed_bytes"])

    needed = []
    await gather_or_cancel(run.train(), follow_the_advice())
    assert client.info()["maxmemory"] == needed[0] < 2.5 * client.info()["used_memory_peak"]
    assert (await status_of(run.config))["shortage"] is None


@pytest.mark.slow
def test_run_and_status_name_a_full_disk_under_the_embedded_redis_and_the_run_goes_on(tmp_path, tiny_model, commands):
    config = write_project(tmp_path, tiny_model, data={"train": "train.jsonl"}, trainer={"steps": 2})
    (point := tmp_path / "out/redis").mkdir(parents=True)
    with Commands(tmp_path, program("bwrap")) as sandboxed:
        mount = "--dev-bind", "/", "/", "--size", 8 * MIB, "--tmpfs", point, "--die-with-parent"
        run = sandboxed.start(*mount, commands.program, "run", config)
        [inside] = wait_for(psutil.Process(run.pid).children)
        disk = Path(f"/proc/{inside.pid}/root{point}")
        wait_for((disk / "appendonlydir").exists)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(9 * MIB))
        said = wait_for(lambda: re.search("Work is paused: .*", run.log.read_text()))[0]
        assert re.search(r"the disk of the embedded Redis is full: .*out/redis has 0.0 KiB free.* about \d+ MiB", said)

        url = f"redis.url=unix://{(disk / 'socket').readlink()}"
        status = asyncio.run(status_of(load_config(config, [url])))
        assert status["shortage"]["of"] == "disk" and "cannot write to its disk" in status["verdict"]
        (disk / "filler").unlink()
        assert run.wait(120) == 0 and len(step_lines(tmp_path)) == 2, run.log.read_text()
