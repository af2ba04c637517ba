"""Resuming a run, training on several ranks, and what a run reports."""

import asyncio
import json
import random
import shutil
import signal
import sys
import time
from collections import Counter

import pytest
from transformers import AutoModelForCausalLM

from infra.errors import InputError
from infra.settings.load import load_config
from tests.support.files import eval_lines, parse_jsonl, read_jsonl, step_lines, write_code, write_jsonl, write_project
from tests.support.parts import program
from tests.support.processes import Commands, wait_for
from tests.support.run import InProcessRun, run_in_process, run_roles

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, tiny_model, redis_server, run_name):
    return InProcessRun(tmp_path, tiny_model, redis_server, run_name)


def archived(folder):
    """Return the archived samples of all steps."""
    return [row for path in sorted(folder.glob("out/archive/*.jsonl")) for row in read_jsonl(path)]


def checkpoints(folder):
    """Return the steps that have a checkpoint."""
    return sorted(int(path.name) for path in folder.glob("out/checkpoints/[0-9]*"))


def trainers(commands):
    return [process for process in commands.living() if "trainer" in process.cmdline()]


@pytest.mark.timeout(900)
def test_kills_at_random_moments_lose_and_repeat_nothing(commands, tmp_path, tiny_model):
    """Saving is made slow, so that a kill can land within it. The fault run kills the trainer at other moments."""
    program("redis-server")
    write_code(
        tmp_path / "site/sitecustomize.py",
        """
        import os, time
        sync = os.fsync
        os.fsync = lambda fd: (time.sleep(0.1 * ("checkpoints" in os.readlink(f"/proc/self/fd/{fd}"))), sync(fd))[1]
        """,
    )
    write_code(
        tmp_path / "loops.py",
        """
        async def noted(chat):
            await chat.generate()
            chat.evidence["made"] = __import__("uuid").uuid4().hex
        """,
    )
    write_project(tmp_path, tiny_model, agents={"noted": "loops.py:noted"})
    rewards = tmp_path / "rewards.py"
    rewards.write_text(rewards.read_text().replace("{**sample.extra,", "{**sample.extra, **sample.evidence,"))
    arguments = ["run", "config.yaml", "trainer.steps=40", "rewards.letters.kwargs.seconds=0.005"]
    rng = random.Random(0)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    for victim, during_a_save in [("trainer", True), ("run", False), ("run", True)]:
        before = len(step_lines(tmp_path))
        run = commands.start(*arguments, env=env)
        wait_for(lambda n=before, run=run: len(step_lines(tmp_path)) > n + 1 or run.poll() is not None)
        [process] = [run] if victim == "run" else trainers(commands)
        if during_a_save:
            wait_for(lambda: list(tmp_path.glob("out/checkpoints/.*.draft/checkpoint.json")))
        time.sleep(rng.uniform(0, 0.1 if during_a_save else 0.3))
        process.kill()
        assert run.wait() in (1, -9), run.log.read_text()
        wait_for(lambda: not commands.living(), 10)
    commands.run(*arguments)
    assert [(line["step"], line["samples/trained"]) for line in step_lines(tmp_path)] == [(n, 16) for n in range(1, 41)]
    rows = archived(tmp_path)
    assert list(Counter(row["extra"]["row"] for row in rows).values()) == [4] * 160
    scored = {call["made"] for call in read_jsonl(tmp_path / "calls.jsonl") if call["row"] >= 0}
    assert scored == {row["evidence"]["made"] for row in rows}, "no rollout that reached Redis was made again"
    assert checkpoints(tmp_path) == [32, 36, 40] and not list(tmp_path.glob("out/checkpoints/.*"))
    assert not list(tmp_path.glob("out/journal/*")) and not (tmp_path / "out/weights").exists()


@pytest.mark.timeout(900)
def test_sigterm_saves_and_two_ranks_continue_with_more_steps_and_an_empty_redis(commands, tmp_path, tiny_model):
    program("redis-server")
    write_project(tmp_path, tiny_model)
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": f"{n}?", "row": n} for n in range(8)])
    arguments = ["run", "config.yaml", "trainer.checkpoint_every=1000", "rewards.letters.kwargs.seconds=0.01"]
    run = commands.start(*arguments, "trainer.steps=500", "trainer.devices=[cpu, cpu]")
    wait_for(lambda: len(step_lines(tmp_path)) >= 3 or run.poll() is not None)
    run.send_signal(signal.SIGTERM)
    assert run.wait() == 130 and commands.living() == [], run.log.read_text()
    [step] = checkpoints(tmp_path)
    assert step == len(step_lines(tmp_path)) and not list(tmp_path.glob("out/journal/*"))
    position = json.loads(next(tmp_path.glob("out/checkpoints/*/checkpoint.json")).read_text())["position"]
    assert position["watermark"] == 4 * step

    shutil.rmtree(tmp_path / "out/redis")
    steps = step + 20 + step % 2
    done = commands.run(*arguments, f"trainer.steps={steps}", "trainer.devices=[cpu, cpu]", "trainer.parallel=fsdp")
    assert "of which 0 are repeated" in done.stderr and commands.living() == []
    assert [line["step"] for line in step_lines(tmp_path)] == list(range(1, steps + 1))
    assert Counter((row["extra"]["row"], (row["step"] - 1) // 2) for row in archived(tmp_path)) == {
        (row, epoch): 4 for row in range(8) for epoch in range(steps // 2)
    }
    assert eval_lines(tmp_path)[-1]["eval/letters"] > 0.9 and step_lines(tmp_path)[1]["global_seqlen/balanced_min"] > 0
    AutoModelForCausalLM.from_pretrained(tmp_path / "out/final")


async def test_a_second_trainer_is_refused_the_output_folder(run, commands):
    refusals = []

    async def start_a_second_trainer(_):
        refusals.append(await asyncio.to_thread(commands.run, "trainer", "config.yaml", "run=another", status=2))

    run.configure(range(4), "trainer.steps=1")
    await run.train(start_a_second_trainer)
    assert "is at work in" in refusals[0].stderr


def test_deleting_a_checkpoint_goes_back_to_the_one_before(commands, tmp_path, tiny_model, redis_server, run_name):
    config = write_project(tmp_path, tiny_model, run=run_name, redis={"url": redis_server.url})
    asyncio.run(run_roles(load_config(config, ["trainer.steps=8"])))
    (tmp_path / "out/checkpoints/000008/optimizer-0.safetensors").unlink()
    assert "000008 is damaged" in commands.run("trainer", "config.yaml", status=2).stderr
    shutil.rmtree(tmp_path / "out/checkpoints/000008")
    # A job scheduler may set WORLD_SIZE. Without torchrun, the trainer must not wait for a second rank.
    done = commands.run("run", "config.yaml", "trainer.steps=10", env={"WORLD_SIZE": "2"})
    assert "going back from step 8 to step 4" in done.stderr
    assert [line["step"] for line in step_lines(tmp_path)] == list(range(1, 11))
    assert list(Counter(row["extra"]["row"] for row in archived(tmp_path)).values()) == [4] * 40
    assert len(list(tmp_path.glob("out/rewound/*/archive/*"))) == 4
    shutil.rmtree(tmp_path / "out/checkpoints")
    assert "its checkpoints and its journal are gone" in commands.run("run", "config.yaml", status=2).stderr


def test_a_finished_run_continues_with_another_learning_rate_from_the_same_weights(tmp_path, tiny_model, redis_server):
    config = write_project(tmp_path, tiny_model)
    run_in_process(config, redis_server, "trainer.steps=5", "trainer.checkpoint_every=50")
    weights = (tmp_path / "out/final/model.safetensors").read_bytes()
    run_in_process(config, redis_server, "trainer.steps=6", "trainer.learning_rate=0")
    assert [(line["step"], line["samples/trained"]) for line in step_lines(tmp_path)] == [(n, 16) for n in range(1, 7)]
    assert eval_lines(tmp_path)[-1]["step"] == 6
    assert (tmp_path / "out/final/model.safetensors").read_bytes() == weights


def test_a_run_does_not_continue_with_another_model_or_other_data(tmp_path, tiny_model, redis_server):
    config = write_project(tmp_path, tiny_model)
    run_in_process(config, redis_server, "trainer.steps=1")

    def refusal(*changes):
        with pytest.raises(InputError) as raised:
            run_in_process(config, redis_server, "trainer.steps=2", *changes)
        return str(raised.value)

    same_name = shutil.copytree(tmp_path / "out/final", tmp_path / "other" / tiny_model.name)
    for key, value in (("model.name", same_name), ("data.columns.ground_truth", "row")):
        message = refusal(f"{key}={value}")
        assert key in message and "--fresh" in message
    assert "trainer.lora is" in refusal("trainer.lora.rank=4")
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": f"{n}?", "row": n} for n in range(9)])
    assert "data.train gives other prompts" in refusal()
    assert len(step_lines(tmp_path)) == 1


@pytest.mark.timeout(600)
def test_torchrun_starts_the_ranks(tmp_path, tiny_model, redis_server, run_name, commands):
    """torchrun's store listens on every address, so torchrun gets a network of its own."""
    bwrap = program("bwrap")
    write_project(tmp_path, tiny_model, run=run_name, redis={"url": redis_server.url})
    arguments = [
        "config.yaml",
        "trainer.steps=25",
        "trainer.lora.rank=8",
        "trainer.learning_rate=0.02",
        "trainer.kl=0.001",
    ]
    roles = [commands.start(role, *arguments) for role in ("producer", "agent-worker", "reward-worker")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    with Commands(tmp_path, bwrap) as isolated:
        sandbox = ["--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
        isolated.run(*sandbox, *torchrun, "-m", "rewardstream", "trainer", *arguments, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [role.wait() for role in roles] == [0] * 3
    lines = step_lines(tmp_path)
    assert len(lines) == 25 and lines[0]["global_seqlen/balanced_min"] < lines[0]["global_seqlen/balanced_max"] * 1.5
    assert lines[0]["kl"] == pytest.approx(0, abs=1e-6) and lines[-1]["kl"] > 0.01
    assert sum(line["reward/mean"] for line in lines[-5:]) > sum(line["reward/mean"] for line in lines[:5])


def test_dynamic_sampling_and_evaluation_are_reported_and_archived(commands, tmp_path, tiny_model, redis_server):
    code = """
        def mixed(samples):
            row = samples[0].extra["row"]
            if row == 5:
                return [1.0, float("nan"), float("inf"), 0.0]
            passing = 0 if row % 3 == 0 else -row if row < 0 else 1
            return [float(place < passing) for place in range(len(samples))]
    """
    write_code(tmp_path / "mixed.py", code)
    config = write_project(tmp_path, tiny_model, rewards={"mixed": "mixed.py:mixed"})
    held_out = [(-1, "a"), (-2, "a"), (-3, "b")]  # of which 1, 2 and none of the samples pass
    write_jsonl(tmp_path / "eval.jsonl", [{"prompt": f"{row}", "row": row, "data_source": s} for row, s in held_out])
    options = ["steps=6", "max_dropped=1", "eval_samples=4", "eval_every=3"]
    run_in_process(config, redis_server, "data.shuffle=false", *(f"trainer.{option}" for option in options))

    lines, rows = step_lines(tmp_path), archived(tmp_path)
    assert [row["extra"]["row"] for row in rows[::4]] == list(range(30))
    assert [row["extra"]["row"] for row in rows[::4] if row["dropped"]] == [0, 6, 12, 15, 21, 27]
    assert [line["groups/dropped"] for line in lines] == [1] * 6 and max(line["staleness/max"] for line in lines) <= 1
    assert [line["groups/without_signal_share"] for line in lines] == pytest.approx([0.4, 0.4, 0.2] * 2)
    assert (lines[1]["failures/mixed"], lines[1]["samples/trained"]) == (2, 14)
    assert ["finite" in row["error"] for row in read_jsonl(tmp_path / "out/failures/000002.jsonl")] == [True] * 2
    for line in lines:
        parts = [line[f"time/{part}"] for part in ("wait", "journal", "update", "publish", "checkpoint")]
        assert 0.5 * line["time/step"] < sum(parts) <= line["time/step"] and line["entropy"] > 0

    assert [line["step"] for line in eval_lines(tmp_path)] == [0, 3, 6]
    expected = {"mean": 0.25, "pass@1": 0.25, "pass@2": (1 / 2 + 5 / 6) / 3, "pass@4": 2 / 3, "mixed/pass@4": 2 / 3}
    expected |= {"source/a/mean": 3 / 8, "source/a/pass@4": 1, "source/b/pass@4": 0}
    assert {key: eval_lines(tmp_path)[0][f"eval/{key}"] for key in expected} == pytest.approx(expected)

    again = parse_jsonl(commands.run("score", "out/archive/000001.jsonl", "--reward", "mixed.py:mixed").stdout)
    assert [(row["id"], row["reward"]) for row in again] == [(row["id"], row["score"]["reward"]) for row in rows[:20]]
