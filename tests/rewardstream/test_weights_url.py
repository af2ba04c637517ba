"""Runs whose weights go through a real S3 server, to agent workers that share no folder with the trainer."""

import asyncio
import signal
import sys

import pytest

from infra.errors import InputError, RunError
from infra.output import OutputFolder
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.tasks import race
from infra.weights.remote import outages, uploader
from infra.weights.remote.bucket import Bucket
from infra.weights.store import check_weight_store
from rewardstream.offline.evaluate import evaluate
from rewardstream.status.snapshot import take_snapshot
from tests.support.agents import serve
from tests.support.files import eval_lines, step_lines, write_code, write_project
from tests.support.processes import Commands, eventually, free_port, wait_for
from tests.support.run import run_roles
from tests.support.s3 import BUCKET, KEY, SECRET
from trainer.checkpoints.run_record import delete_results

pytestmark = pytest.mark.slow


class Run:
    """An on-policy run. Its steps are large, so a sampler with any other weights shows in `log_prob_gap`."""

    def __init__(self, folder, model, redis, name, s3):
        self.folder, self.redis, self.name, self.s3, self.prefix = folder, redis, name, s3, f"{BUCKET}/{name}"
        self.path = write_project(folder, model, run=name, redis={"url": redis.url, "lease": 2})

    def config(self, *overrides):
        given = [
            "trainer.max_staleness=0",
            "trainer.checkpoint_every=1",
            f"trainer.weights_url={self.s3.url(self.prefix)}",
        ]
        given += [f"trainer.weights_cache={self.folder}/trainer", *overrides]
        return load_config(self.path, list({each.partition("=")[0]: each for each in given}.values()))

    async def train(self, *overrides, after_step=None, worker=()):
        apart = [f"output={self.folder}/elsewhere", f"trainer.weights_cache={self.folder}/worker", *worker]
        await run_roles(self.config(*overrides), after_step, worker_config=self.config(*overrides, *apart))

    def objects(self):
        return [name for name in self.s3.files.find(self.prefix) if "." in name]  # SeaweedFS lists empty folders too

    def assert_it_has_finished_on_policy(self, steps, gap=1e-4):
        lines = step_lines(self.folder)
        assert [(line["step"], line["samples/trained"]) for line in lines] == [(n + 1, 16) for n in range(steps)]
        assert max(line.get("log_prob_gap", 0) for line in lines) < gap
        assert sum(line["updates/made"] for line in lines) >= steps / 2
        assert eval_lines(self.folder)[-1]["step"] == steps
        assert not (self.folder / "elsewhere").exists() and not (self.folder / "out/weights").exists()
        assert not list(self.folder.glob("trainer/*")) and not list(self.folder.glob("worker/*"))

    async def outages(self):
        async with Broker(self.redis.url, self.name) as broker:
            return (await take_snapshot(self.config(), broker)).outages


@pytest.fixture
def run(tmp_path, tiny_model, redis_server, run_name, s3):
    return Run(tmp_path, tiny_model, redis_server, run_name, s3)


@pytest.mark.parametrize(
    ("setting", "gap"),
    [("trainer.lora.rank=4", 1e-4), ("scoring.mode=colocate", 1e-4), ("rollout.dtype=bfloat16", 0.01)],
)
async def test_the_sampler_has_each_steps_weights_and_the_store_stays_small(run, setting, gap, monkeypatch):
    monkeypatch.setattr(uploader, "MOST_DELTAS", 2)
    run.s3.files.pipe_file(f"{run.prefix}/notes.txt", b"mine")
    counts = []

    async def count(_):
        counts.append(sum(name.endswith(".json") for name in run.objects()))

    await run.train("trainer.steps=10", setting, after_step=count)
    run.assert_it_has_finished_on_policy(10, gap)
    assert 2 < max(counts) <= 9 and run.objects() == [f"{run.prefix}/notes.txt"]


async def test_a_worker_that_joins_late_builds_the_weights_from_a_full_set_and_deltas(run, caplog):
    config = run.config(f"output={run.folder}/elsewhere", f"trainer.weights_cache={run.folder}/late")
    caplog.set_level("INFO", "infra.weights")
    has_joined = asyncio.Event()

    async def join(step):
        if step == 2:
            has_joined.set()
            await eventually(lambda: list(run.folder.glob("late/*/publications/000002-*")))

    async def late_worker():
        await has_joined.wait()
        async with Broker(run.redis.url, run.name) as broker:
            await serve(config, broker, asyncio.Event())

    await race(run.train("trainer.steps=6", "rollout.workers=2", after_step=join), late_worker())
    run.assert_it_has_finished_on_policy(6)
    assert caplog.text.count("weights 000000-") == 1 and caplog.text.count("weights 000002-") == 2


async def test_starting_afresh_removes_what_the_stopped_run_has_left(run):
    seen = []

    async def stop(_):
        await eventually(run.objects)
        seen.append(set(run.objects()))
        return True

    for _ in range(2):
        await run.train(after_step=stop)
        delete_results(OutputFolder(run.folder / "out"))
        run.redis.client.delete(*run.redis.client.keys(f"rs:{{{run.name}}}:*"))
    assert seen[0].isdisjoint(run.objects()) and seen[1] <= set(run.objects())


async def test_a_worker_gets_past_a_damaged_delta_a_missing_one_and_an_emptied_store(run, monkeypatch, caplog):
    write = Bucket.write

    def write_badly(bucket, name, content):
        step = name.partition("/")[2][:6] if ".delta." in name else None
        if step == "000003" and name.endswith(".json"):
            run.s3.files.rm(run.objects())
        elif step != "000002" or name.endswith(".json"):
            write(bucket, name, content[:-9] + bytes(9) if step == "000001" and name.endswith(".zst") else content)

    monkeypatch.setattr(Bucket, "write", write_badly)
    await run.train("trainer.steps=5")
    run.assert_it_has_finished_on_policy(5)
    assert caplog.text.count("Asking the trainer for a full set") == 3 and not run.objects()


async def test_a_store_that_is_down_or_silent_only_pauses_the_run(run, monkeypatch):
    monkeypatch.setattr(outages, "SILENT_SECONDS", 1)
    monkeypatch.setattr("infra.coordination.outages._NOTICE_SECONDS", 1)
    read, reads = Bucket.read, []

    def read_until_the_server_dies(bucket, name):
        if "/000001" in name and not reads:
            reads.append(name)
            run.s3.kill()
        return read(bucket, name)

    async def paused_because(reason):
        while not any(f"s3://{run.prefix} is unavailable: {reason}" in text for text in await run.outages()):
            assert not training.done()
            await asyncio.sleep(0.1)

    async def freeze(step):
        if step == 3:
            run.s3.process.send_signal(signal.SIGSTOP)

    monkeypatch.setattr(Bucket, "read", read_until_the_server_dies)
    write_code(run.folder / "impatient.py", "async def loop(chat):\n    await chat.generate()")
    agent = [f"agents.mine.use={run.folder}/impatient.py:loop", "agents.mine.timeout=2"]
    training = asyncio.create_task(run.train("trainer.steps=5", *agent, after_step=freeze))
    await paused_because("Could not connect")  # in the worker, which holds prompts
    await asyncio.sleep(2.5)
    assert len(step_lines(run.folder)) == 1
    await asyncio.to_thread(run.s3.start)
    await eventually(lambda: len(step_lines(run.folder)) >= 2)
    try:
        await eventually(lambda: (run.folder / "out/checkpoints/000003").exists())
        await paused_because("it does not answer")
    finally:
        run.s3.process.send_signal(signal.SIGCONT)
    await training
    run.assert_it_has_finished_on_policy(5)


async def test_a_checkpoint_is_evaluated_without_the_store(run):
    await run.train("trainer.steps=2")
    unreachable = run.s3.url(BUCKET, endpoint=f"http://127.0.0.1:{free_port()}")
    line = await evaluate(run.config(f"trainer.weights_url={unreachable}"), 2, "again", print)
    assert line["eval/mean"] == eval_lines(run.folder)[-1]["eval/mean"]


async def test_a_worker_with_another_url_than_the_trainer_says_so(run):
    with pytest.raises(RunError, match="must name the same place here as in the trainer"):
        await run.train(worker=[f"trainer.weights_url={run.s3.url(BUCKET + '/other')}"])
    with pytest.raises(InputError, match="weights_url is 'missing' here, but 'given' in the run's trainer"):
        await run.train(worker=["trainer.weights_url=null"])


@pytest.mark.parametrize("for_writing", [True, False])
async def test_a_wrong_bucket_and_wrong_credentials_are_mistakes_and_a_dead_server_is_an_outage(run, for_writing):
    async def check(url):
        return await check_weight_store(run.config(f"trainer.weights_url={url}").trainer, for_writing=for_writing)

    s3 = run.s3
    for url, cause in (
        (s3.url("wieghts/run"), "there is no bucket 'wieghts'"),
        (s3.url(BUCKET, login=f"{KEY}:{SECRET}x@"), "signature|Forbidden"),
        (s3.url(BUCKET, login=""), "Unable to locate credentials"),
    ):
        with pytest.raises(InputError, match=cause) as raised:
            await check(url)
        assert KEY not in str(raised.value) and SECRET not in str(raised.value)
    assert "Could not connect" in await check(s3.url(BUCKET, endpoint=f"http://127.0.0.1:{free_port()}"))
    assert await check(s3.url(run.prefix)) is None and not run.objects() and s3.files.ls("") == [BUCKET]


def test_commands_name_a_wrong_bucket_before_they_delete_anything(run, commands):
    (run.folder / "out").mkdir()
    (run.folder / "out/run.json").touch()
    for command in (["check"], ["run", "--fresh"], ["trainer", "--fresh"]):
        done = commands.run(*command, "config.yaml", f"trainer.weights_url={run.s3.url('wieghts')}", status=2)
        assert "there is no bucket 'wieghts'" in done.stderr and "Traceback" not in done.stderr
    assert (run.folder / "out/run.json").exists()


@pytest.mark.timeout(600)
def test_a_trainer_that_is_killed_while_it_publishes_resumes_and_no_credential_is_stored(run, commands, tmp_path):
    """The second trainer has two ranks under FSDP. The agent worker has its credentials in the environment."""
    code = """
        import os, signal
        from infra.weights.remote.bucket import Bucket

        def write(bucket, name, content, write=Bucket.write):
            if "/000003" in name and name.endswith(".json"):
                os.kill(os.getpid(), signal.SIGKILL)
            write(bucket, name, content)

        Bucket.write = write
    """
    write_code(tmp_path / "dying/run.py", f"{code}\n        from rewardstream.__main__ import main\n        main()")
    shared = ["config.yaml", "trainer.steps=6", "trainer.max_staleness=0", "trainer.checkpoint_every=2"]
    url = f"trainer.weights_url={run.s3.url(run.prefix)}"
    trainer = ["trainer", *shared, url, f"trainer.weights_cache={tmp_path}/trainer"]
    apart = [*shared, f"output={tmp_path}/elsewhere"]
    variables = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": run.s3.endpoint}
    worker = [f"trainer.weights_url=s3://{run.prefix}", f"trainer.weights_cache={tmp_path}/worker"]
    roles = [commands.start(role, *apart, url) for role in ("producer", "reward-worker")]
    roles.append(commands.start("agent-worker", *apart, *worker, env=variables))
    with Commands(tmp_path, sys.executable) as python:
        python.run("dying/run.py", *trainer, status=-signal.SIGKILL)
    assert any("/000003" in name for name in run.objects())
    roles.append(commands.start(*trainer, "trainer.devices=[cpu, cpu]", "trainer.parallel=fsdp"))
    wait_for(lambda: all(role.poll() is not None for role in roles) or any(role.poll() for role in roles), 300)
    assert [role.poll() for role in roles] == [0] * 4, [role.log.read_text() for role in roles]
    run.assert_it_has_finished_on_policy(6)
    assert not run.objects()
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    stored += [path.read_bytes() for path in run.redis.socket.parent.rglob("*.aof")]
    assert any(run.name.encode() + b"}:progress" in content for content in stored), "Redis's log has every write"
    assert not any(secret.encode() in content for content in stored for secret in (KEY, SECRET[3:]))
