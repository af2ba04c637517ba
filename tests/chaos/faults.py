"""Each fault is a function of the world and a random generator. It returns when its cause is gone."""

import contextlib
import signal
import time
from functools import partial

import psutil
import pytest

from tests.chaos.world import LEASE, ROLES
from tests.support.files import write_jsonl

REWARD_WORKERS = [role for role, command in ROLES.items() if command[0] == "reward-worker"]


def kill(roles, world, chance):
    world.processes[role := chance.choice(roles)].kill()
    world.processes[role].wait()
    world.start_role(role)


def freeze(roles, world, chance):
    (process := world.processes[chance.choice(roles)]).send_signal(signal.SIGSTOP)
    time.sleep(1.25 * LEASE)
    process.send_signal(signal.SIGCONT)


def kill_a_reward(world, chance):
    """The workers are let settle first, since a process that dies while it loads is taken for a broken reward."""
    world.settle()
    worker = psutil.Process(world.processes[role := chance.choice(REWARD_WORKERS)].pid)
    world.wait_for(lambda: "scoring with" in world.processes[role].log.read_text())
    world.send(200)
    time.sleep(chance.uniform(0.02, 0.2))
    chance.choice([child for child in worker.children() if child.name() != "sh"]).kill()
    world.settle()


def kill_a_client(world, chance):
    rows = ({"response": "a", "evidence": {"made": f"lost-{n}"}} for n in range(20_000))
    write_jsonl(world.folder / "rows.jsonl", rows)
    (out := world.folder / "scores.jsonl").unlink(missing_ok=True)
    client = world.commands.start("score", "rows.jsonl", "--config", "config.yaml", "--out", out)
    world.wait_for(lambda: client.poll() is not None or (out.exists() and out.stat().st_size))
    client.kill()
    assert client.wait() == -9, client.log.read_text()


def replace_a_frozen_trainer(world, chance):
    world.settle()
    time.sleep(chance.uniform(0, 0.3))
    (old := world.processes["trainer"]).send_signal(signal.SIGSTOP)
    world.start_role("trainer")
    world.settle()
    old.send_signal(signal.SIGCONT)
    assert old.wait(60) == 1 and "another trainer has taken over" in old.log.read_text(), old.log.read_text()


def fill_the_disk(world, chance):
    """Some room is left, so that the checkpoint fails at any of its files."""
    with (filler := world.disk / "filler").open("wb", buffering=0) as file:
        with pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(2**16))
        file.truncate(file.tell() - chance.randrange(2**17))
    trainer = world.processes["trainer"]
    world.wait_for(lambda: trainer.poll() is not None, may_end=["trainer"])
    said = trainer.log.read_text()
    assert trainer.returncode == 1 and "free some space" in said and "Traceback" not in said, said
    assert not list(world.disk.glob(".*"))
    filler.unlink()
    world.start_role("trainer")


def fill_redis(world, chance):
    with contextlib.ExitStack() as undo:
        world.servers.master.client.config_set("maxmemory", 1)
        undo.callback(world.servers.master.client.config_set, "maxmemory", 0)
        time.sleep(chance.uniform(0.3, 1.5) * LEASE)


def upset_the_judge(mood, world, chance):
    world.ledger.judge_mood = mood
    time.sleep(chance.uniform(0.5, 1.5))
    world.ledger.judge_mood = None


FAULTS = {
    "kill -9 of a reward worker": (28, partial(kill, REWARD_WORKERS)),
    "kill -9 of a reward's process": (5, kill_a_reward),
    "kill -9 of the producer": (5, partial(kill, ["producer"])),
    "kill -9 of the agent worker": (4, partial(kill, ["agent worker"])),
    "kill -9 of the trainer": (5, partial(kill, ["trainer"])),
    "kill -9 of a client": (2, kill_a_client),
    "a frozen reward worker": (12, partial(freeze, REWARD_WORKERS)),
    "a frozen producer, agent worker or trainer": (9, partial(freeze, ["producer", "agent worker", "trainer"])),
    "a frozen trainer that is replaced": (2, replace_a_frozen_trainer),
    "a restart of Redis from its file": (12, lambda world, _: world.servers.restart()),
    "a power cut of Redis": (12, lambda world, chance: world.servers.cut_power(chance.uniform(0.1, 1.5))),
    "a restart of Redis without its data": (6, lambda world, _: world.servers.restart_empty()),
    "a failover to a replica that lags": (8, lambda world, chance: world.servers.fail_over(chance.uniform(0, 1.5))),
    "a flushed script cache": (20, lambda world, _: world.servers.master.client.script_flush()),
    "cut connections": (24, lambda world, _: world.servers.master.relay.doom("ours", "cut")),
    "stalled connections": (10, lambda world, _: world.servers.master.relay.doom("ours", "stalled")),
    "Redis at maxmemory": (10, fill_redis),
    "a full disk during a checkpoint": (3, fill_the_disk),
    **{
        f"a judge that gives {mood}": (6, partial(upset_the_judge, mood))
        for mood in ("429", "500", "rubbish", "silence")
    },
}
"""By name: how often the whole run has it, and its function."""
