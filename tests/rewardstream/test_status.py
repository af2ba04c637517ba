"""`rewardstream status`: what it shows, and whether its advice helps."""

import asyncio
import json
import re
import statistics
import subprocess
import time
from dataclasses import replace

import pytest

from infra.coordination.heartbeat import WorkerReport
from infra.messages.codec import encode
from infra.messages.types import Progress, SampleMeta, Trajectory
from infra.settings.load import load_config
from infra.streams.keys import Keys
from rewardstream import Sample
from rewardstream.status.diagnosis import diagnose
from rewardstream.status.report import status_of
from rewardstream.status.snapshot import Snapshot, Stage
from tests.support.files import step_lines, write_code, write_project
from tests.support.parts import ROOT
from tests.support.processes import wait_for

LOOKAHEAD = ["trainer.lookahead=2", "trainer.max_staleness=8"]


def snapshot(generating=100, scoring=100, training=100, full=1.0, shares=None, **changes):
    def stage(name, capacity, workers=1):
        reports = [WorkerReport(name="w", stage=name, capacity=capacity, full_share=full, **shares or {})] * workers
        return Stage(name=name, capacity=capacity, workers=reports, latency_seconds=2)

    stages = [
        stage("producing", None),
        stage("generating", generating),
        stage("scoring", scoring, 2),
        stage("training", training),
    ]
    return Snapshot(**{"run": "r", "phase": "train", "stages": stages} | changes)


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (snapshot(scoring=35), "scoring is the bottleneck: about 6 reward workers would keep up"),
        (snapshot(scoring=35, full=0.1), "takes 2 s without queueing, so more workers would not help"),
        (snapshot(generating=40, training=80), "generating is the bottleneck: about 2 agent workers"),
        (snapshot(generating=1), "about 4 agent workers"),
        (snapshot(generating=20, shares={"sampling_share": 0.1}), "not help. Resume with trainer.lookahead=9 "),
        (snapshot(generating=20, shares={"straggler_share": 0.3}), "about 4 agent workers"),
        (snapshot(training=None, shares={"straggler_share": 0.9}), "lookahead=2 trainer.max_staleness=32"),
        (snapshot(training=30), "training is the bottleneck: about 4 ranks"),
        (snapshot(training=80), "in balance"),
        (snapshot(training=None), "too early"),
        (snapshot(scoring=1, outages=["the judge is down"]), "work is paused: the judge is down"),
        (snapshot(stages=[Stage(name="scoring", pool="models")]), "no reward worker is at work for the pool 'models'"),
        (snapshot(phase="scoring", stages=[replace(snapshot().stages[2], backlog=9000)]), "about 6 reward workers"),
        (snapshot(phase="scoring", stages=[replace(snapshot().stages[2], backlog=99, rate=95)]), "about 4 reward"),
        (snapshot(phase="scoring", stages=[replace(snapshot().stages[2], backlog=99, rate=5)]), "keeps up"),
        (snapshot(phase="scoring", stages=[replace(snapshot(scoring=None).stages[2], backlog=99)]), "too early"),
    ],
)
def test_the_verdict_names_the_bottleneck_and_the_cure(tmp_path, seen, words):
    assert words in diagnose(seen, load_config(write_project(tmp_path, "model"))).text


@pytest.mark.parametrize(
    ("overrides", "shares", "words"),
    [
        (["trainer.max_staleness=0"], {"sampling_share": 0.1}, "more workers would not help"),
        (["rollout.concurrency=16"], {"sampling_share": 0.1}, "about 2 agent workers"),
        (LOOKAHEAD, {"straggler_share": 0.8, "overdue_share": 0.7}, "lookahead=2 trainer.max_staleness=16"),
        (LOOKAHEAD, {"straggler_share": 0.8, "overdue_share": 0.1}, "lookahead=5 trainer.max_staleness=10"),
    ],
)
def test_the_advice_for_rollouts_that_wait_depends_on_what_limits_them(tmp_path, overrides, shares, words):
    config = load_config(write_project(tmp_path, "model"), overrides)
    assert words in diagnose(snapshot(generating=10, shares=shares), config).text


@pytest.mark.slow
def test_status_and_the_recipes_show_a_backlog_its_holder_and_an_old_worker(commands, tmp_path, own_redis_server):
    code = """
        import pathlib, time

        def held(sample):
            while sample.response == "held":
                time.sleep(0.1)
            return 1 / len(sample.response)
    """
    file, keys, client = write_code(tmp_path / "held.py", code), Keys("quickstart"), own_redis_server.client
    config = {"run": "quickstart", "redis": {"url": own_redis_server.url}, "rewards": {"held": "held.py:held"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    def add(*responses):
        for number, response in enumerate(responses):
            trajectory = Trajectory(meta=SampleMeta(id=f"s{number}", kind="train"), sample=Sample(response=response))
            client.xadd(keys.trajectories, encode(trajectory))

    def status():
        return json.loads(commands.run("status", "config.yaml", "--json").stdout)

    assert "no reward worker" in status()["verdict"]
    old = commands.start("reward-worker", "config.yaml")
    client.xadd(keys.trajectories, {"not": "ours"})
    add("ab", "")
    wait_for(lambda: client.xlen(keys.scores) == 2)
    add(*["held"] * 400)
    wait_for(lambda: any(b'"failed": 1' in value for value in client.hvals(keys.workers)))
    [stage] = (seen := status())["stages"]
    assert (stage["backlog"], stage["failed"], len(stage["workers"]), seen["dead"]) == (400, 1, 1, 1)
    assert 0 < stage["oldest_seconds"] < 60 and stage["rate"] > 0 and stage["outdated"] == []

    client.set(keys.waiting, "the judge is down")
    client.xadd(keys.progress, encode(Progress(policy_version=7)))
    name = stage["workers"][0]["name"]
    expected = ["lag", name, name, "capacity", '"0.5"', "policy_version", "the judge is down", "dead_reason"]
    recipes = re.findall("^redis-cli (.*)", (ROOT / "docs/redis-cli.md").read_text(), re.MULTILINE)
    for recipe, sign in zip(recipes, expected, strict=True):
        assert sign in subprocess.check_output(
            f"redis-cli -s {own_redis_server.socket} --no-raw {recipe}", shell=True, text=True
        )

    file.write_text(file.read_text() + "# changed\n")
    commands.start("reward-worker", "config.yaml")
    wait_for(lambda: client.hlen(keys.workers) == 2)
    shown = commands.run("status", "config.yaml").stdout
    assert re.search(f"old version of the rewards of scoring: {name}$", shown, re.MULTILINE)
    assert "1 dead entries" in shown and "Work is paused: the judge is down." in shown
    old.terminate()
    assert old.wait() == 0 and client.hlen(keys.workers) == 1


SLOW = """
import asyncio, pathlib, time

def seconds(stage):
    return float(pathlib.Path(__file__).with_name(stage).read_text())

async def loop(chat):
    await asyncio.sleep(seconds("generating"))
    await chat.generate()

def reward(sample):
    time.sleep(seconds("scoring"))
    return float(hash(sample.response) % 97)

def loss(log_probs, advantage):
    time.sleep(seconds("training"))
    return -advantage * log_probs
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("slow", ["scoring", "generating", "training"])
def test_status_names_the_slow_stage_and_its_advice_clears_the_backlog(
    commands, tmp_path, tiny_model, redis_server, run_name, slow
):
    """Every stage sleeps for each sample, so that the number of cores does not matter. One stage sleeps longer."""
    write_code(tmp_path / "slow.py", SLOW)
    for stage in ("generating", "scoring", "training"):
        # A worker has a group's four conversations under way at once.
        (tmp_path / stage).write_text(str((0.27 if stage == slow else 0.1) * (4 if stage == "generating" else 1)))
    write_project(
        tmp_path,
        tiny_model,
        run=run_name,
        redis={"url": redis_server.url},
        data={"train": "train.jsonl"},
        agents={"loop": "slow.py:loop"},
        rollout={"group_size": 4, "max_new_tokens": 4, "concurrency": 4},
        rewards={"slow": "slow.py:reward"},
        trainer={"steps": 1000, "groups_per_step": 4, "loss": "slow.py:loss", "max_staleness": 2},
    )
    env = {"OMP_NUM_THREADS": "1"}
    roles = {
        r: commands.start(r, "config.yaml", env=env) for r in ("producer", "agent-worker", "reward-worker", "trainer")
    }

    def status():
        return asyncio.run(status_of(load_config(tmp_path / "config.yaml")))

    def stage_of(seen):
        return next(stage for stage in seen["stages"] if stage["name"] == slow)

    def measure():
        first = len(step_lines(tmp_path)) + 2
        wait_for(lambda: len(step_lines(tmp_path)) >= first, 240)
        seen = []
        while len(step_lines(tmp_path)) < first + 3:
            seen.append(status())
            time.sleep(0.5)
        waiting = statistics.mean(stage_of(one)["backlog"] / stage_of(one)["capacity"] for one in seen)
        return seen[-1], waiting, statistics.mean(line["time/step"] for line in step_lines(tmp_path)[first:])

    seen, waiting, seconds = measure()
    advice = seen["bottleneck"]
    assert advice["stage"] == slow and 2 <= advice["workers"] <= 4, seen
    if slow == "training":
        roles["trainer"].terminate()
        assert roles["trainer"].wait() == 0
        commands.start("trainer", "config.yaml", f"trainer.devices={['cpu'] * advice['workers']}", env=env)
    else:
        for _ in range(advice["workers"] - 1):
            commands.start({"scoring": "reward-worker", "generating": "agent-worker"}[slow], "config.yaml", env=env)
        wait_for(lambda: len(stage_of(status())["workers"]) == advice["workers"], 180)
    after, waiting_after, seconds_after = measure()
    print(seen["verdict"], after["verdict"], f"backlog / capacity: {waiting:.1f} -> {waiting_after:.1f}", sep="\n")
    assert (after["bottleneck"] or {}).get("stage") != slow, after
    assert waiting_after < 0.6 * waiting and seconds_after < 0.7 * seconds
