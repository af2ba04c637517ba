"""Whole runs with a lookahead, in which the test decides when the slow rollouts end."""

import asyncio

import pytest

from agent_workers.worker import AgentWorker
from infra.coordination.heartbeat import PRODUCING, WorkerReport, live_workers, send_heartbeats
from infra.coordination.progress import latest_progress
from infra.messages.codec import encode
from infra.messages.types import Prompt, Row, SampleMeta
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.tasks import gather_or_cancel, race
from rewardstream.status.report import status_of
from tests.support.files import eval_lines, read_jsonl, step_lines, write_code
from tests.support.processes import eventually
from tests.support.run import InProcessRun
from trainer.batches.failures import TooManyFailures
from trainer.control.publisher import Publisher

CODE = """
    import asyncio, json, pathlib, random

    HERE = pathlib.Path(__file__).parent

    async def loop(chat):
        with open(HERE / "rollouts.jsonl", "a") as file:
            file.write(json.dumps(chat.extra["row"]) + "\\n")
        await chat.generate()
        while chat.extra.get("slow") and not (HERE / "go").exists():
            await asyncio.sleep(0.01)
        if chat.extra.get("fails"):
            raise TimeoutError

    def reward(sample):
        if (HERE / "bug").exists():
            return 1 / 0
        return 0 if sample.extra.get("flat") else random.random()
"""


@pytest.fixture
def run(tmp_path, tiny_model, own_redis_server, run_name):
    write_code(tmp_path / "tail.py", CODE)
    return InProcessRun(tmp_path, tiny_model, own_redis_server, run_name)


def configure(run, *overrides, steps=6, **marked):
    """Two groups a step, and a lookahead of 2. Each further argument is a column, with the rows that have it set."""
    rows = [{"row": n} | {column: n in numbers for column, numbers in marked.items()} for n in range(40)]
    trainer = {"steps": steps, "groups_per_step": 2, "lookahead": 2, "max_staleness": 16}
    data = {"train": "train.jsonl", "shuffle": False}
    sections = {"agents": {"loop": "tail.py:loop"}, "rewards": {"noise": "tail.py:reward"}}
    run.configure(rows, *overrides, data=data, trainer=trainer, **sections)


def release_at(run, last_step):
    async def after_step(step):
        if step == last_step:
            (run.folder / "go").touch()

    return after_step


async def stop_at_4(step):
    return step == 4


def trained_rows(run):
    return sorted(row for step in run.rows_by_step() for row in step)


async def test_steps_overtake_a_slow_prompt_which_is_then_trained_on_once(run):
    configure(run, f"data.eval={run.folder}/eval.jsonl", "trainer.eval_every=2", slow=[1])
    await run.train(release_at(run, 5))
    assert 1 in run.rows_by_step()[5] and trained_rows(run) == list(range(12))
    assert step_lines(run.folder)[5]["staleness/max"] >= 4
    assert [line["step"] for line in eval_lines(run.folder)] == [0, 2, 4, 6]


@pytest.mark.slow
async def test_steps_wait_in_time_for_several_steps_worth_of_slow_prompts_and_status_says_so(run):
    """The three slow prompts need two steps, and step 5 is the last that may take them."""
    configure(run, "trainer.max_staleness=4", steps=8, slow=[0, 1, 2])

    async def release_once_status_explains():
        await eventually(lambda: len(step_lines(run.folder)) == 3)
        verdict = ""
        while not ("waits for stragglers" in verdict and "max_staleness=8" in verdict):
            await asyncio.sleep(0.2)
            verdict = (await status_of(run.config))["verdict"]
        assert "The oldest has been generating for" in verdict
        assert len(step_lines(run.folder)) == 3
        (run.folder / "go").touch()

    async with Broker(run.server.url, run.name) as broker, asyncio.timeout(60):
        producer = send_heartbeats(broker, WorkerReport(name="producer", stage=PRODUCING))
        await race(gather_or_cancel(run.train(), release_once_status_explains()), producer)
    assert trained_rows(run) == list(range(16))
    assert max(line["staleness/max"] for line in step_lines(run.folder)) <= 4
    assert len(read_jsonl(run.folder / "rollouts.jsonl")) == 4 * 16


@pytest.mark.parametrize("checkpoint_every", [1, 100], ids=["from a checkpoint", "from the journal"])
@pytest.mark.slow
async def test_after_redis_has_lost_everything_only_the_unused_prompts_go_out_again(run, checkpoint_every):
    configure(run, slow=[1, 4])
    run.config = load_config(run.config.path, [f"trainer.checkpoint_every={checkpoint_every}"])
    await race(run.train(), eventually(lambda: len(step_lines(run.folder)) == 5))
    run.server.client.flushall()
    (run.folder / "rollouts.jsonl").unlink()
    (run.folder / "go").touch()
    await run.train()
    assert trained_rows(run) == list(range(12))
    assert sorted(read_jsonl(run.folder / "rollouts.jsonl")) == [1] * 4 + [4] * 4


@pytest.mark.slow
async def test_a_run_in_order_can_be_resumed_with_a_lookahead_and_back(run):
    configure(run, "trainer.lookahead=null", "trainer.max_staleness=1", steps=1, slow=[3])
    await run.train()
    configure(run, steps=8, slow=[3])
    await run.train(stop_at_4)
    assert 3 not in trained_rows(run)
    (run.folder / "go").touch()
    configure(run, "trainer.lookahead=null", "trainer.max_staleness=0", steps=8, slow=[3])
    await run.train()
    assert trained_rows(run) == list(range(16)) and 3 in run.rows_by_step()[4]
    assert [line["staleness/max"] for line in step_lines(run.folder)[4:]] == [0] * 4


async def test_dynamic_sampling_replaces_groups_while_a_slow_one_is_out(run):
    configure(run, "trainer.max_dropped=2", slow=[0], flat=[1, 4, 7])
    await run.train(release_at(run, 5))
    samples = [sample for step in range(1, 7) for sample in run.archive(step)]
    assert trained_rows(run) == list(range(15)) and 0 in run.rows_by_step()[5]
    assert {sample["extra"]["row"] for sample in samples if sample["dropped"]} == {1, 4, 7}
    assert [line["samples/trained"] for line in step_lines(run.folder)] == [8] * 6


async def test_a_stop_announces_no_version_whose_weights_are_not_published(run, monkeypatch):
    """The signal comes during the first step, when the second step already has groups to replace."""
    configure(run, "trainer.max_dropped=2", flat=range(2, 40))
    publish = Publisher.publish

    async def stop_before_publishing(publisher):
        if publisher._state.step == 1:
            await eventually(lambda: run.server.client.xpending(run.keys.scores, "trainer")["pending"] >= 16)
            await asyncio.sleep(0.2)
            publisher._stop.set()
        await publish(publisher)

    monkeypatch.setattr(Publisher, "publish", stop_before_publishing)
    await run.train()
    async with Broker(run.server.url, run.name) as broker:
        assert (len(step_lines(run.folder)), (await latest_progress(broker)).policy_version) == (1, 0)


async def test_time_outs_that_end_together_do_not_stop_the_run(run):
    configure(run, slow=[0, 2], fails=[0, 2])
    await run.train(release_at(run, 5))
    assert [line["samples/failed"] for line in step_lines(run.folder)] == [0, 0, 0, 0, 0, 8]


async def test_a_broken_reward_stops_the_run_without_waiting_for_stragglers_and_wastes_no_rollout(run):
    configure(run, steps=3, slow=[0])
    (run.folder / "bug").touch()
    with pytest.raises(TooManyFailures, match="ZeroDivisionError"):
        await run.train()
    assert not step_lines(run.folder)
    (run.folder / "bug").unlink()
    (run.folder / "go").touch()
    await run.train()
    assert trained_rows(run) == list(range(6)) and not any(line["samples/failed"] for line in step_lines(run.folder))
    assert sum(row != 0 for row in read_jsonl(run.folder / "rollouts.jsonl")) == 4 * 5


async def test_a_worker_holds_all_admitted_prompts_until_another_joins_and_then_half(run, monkeypatch):
    async def answered_late(broker):
        await asyncio.sleep(0.2)
        return await live_workers(broker)

    monkeypatch.setattr("agent_workers.worker.live_workers", answered_late)
    configure(run)
    async with Broker(run.server.url, run.name) as broker:
        keys, stop = broker.keys, asyncio.Event()
        await broker.create_groups(keys.training_groups([]))
        first, second = AgentWorker(run.config, broker, run.config.search), AgentWorker(run.config, broker)
        await asyncio.gather(first.start(), second.start())

        def held():
            return sorted(consumer["pending"] for consumer in run.server.client.xinfo_consumers(keys.prompts, "agents"))

        async def send_prompts():
            """Without a trainer there are no weights, so no rollout ends."""
            for number in range(12):
                meta = SampleMeta(id=f"train-{number}", group=f"train-{number}", kind="train", number=number, size=4)
                run.server.client.xadd(keys.prompts, encode(Prompt(meta=meta, row=Row(prompt="a?", extra={"row": 0}))))
            await eventually(lambda: held() == [6])
            await race(second.serve(stop), eventually(lambda: held() == [3, 6]))

        await race(first.serve(stop), send_prompts())
