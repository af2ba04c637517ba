"""`rewardstream run` and the roles' commands, as real processes, on a tiny model that learns."""

import shutil
import signal
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rewardstream.launcher.cores import share_cores
from tests.support.files import eval_lines, read_jsonl, step_lines, write_code, write_jsonl, write_project
from tests.support.parts import program
from tests.support.processes import Commands, wait_for

PROMISED_METRICS = {
    "reward/mean",
    "reward/letters",
    "samples/trained",
    "samples/failed",
    "staleness/max",
    "time/step",
    "time/wait",
}


def assert_finished(folder, steps):
    """Assert that the run has trained each step once, and return the steps' metrics."""
    lines = step_lines(folder)
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    assert all(line.keys() >= PROMISED_METRICS and line["samples/trained"] == 16 for line in lines)
    assert eval_lines(folder)[-1]["step"] == steps
    return lines


def scored_rows(folder):
    """Count the reward's calls by the step and the training row of their samples."""
    return Counter((call["step"], call["row"]) for call in read_jsonl(folder / "calls.jsonl") if call["row"] >= 0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    """A finished run. It had no redis-server, and its folder has modules with the names of our packages."""
    folder = tmp_path_factory.mktemp("finished")
    write_project(folder, tiny_model)
    for name in ("trainer.py", "infra/__init__.py", "producers.py"):
        write_code(folder / name, "raise SystemExit('the wrong module')")
    overrides = "trainer.eval_every=20", "trainer.trackers=[tensorboard, wandb]"
    env = {"PATH": str(folder), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with Commands(folder) as commands:
        done = commands.run("run", "config.yaml", *overrides, env=env)
        left_running = commands.living()
    return SimpleNamespace(folder=folder, stdout=done.stdout, stderr=done.stderr, left_running=left_running)


@pytest.mark.slow
def test_a_run_learns_without_a_redis_beside_a_users_own_packages(finished):
    lines = assert_finished(finished.folder, 30)
    evaluations = eval_lines(finished.folder)
    assert max(line["staleness/max"] for line in lines) == 1
    assert [line["step"] for line in evaluations] == [0, 20, 30]
    assert evaluations[0]["eval/letters"] < 0.3 and evaluations[-1]["eval/letters"] > 0.9
    assert list(scored_rows(finished.folder).values()) == [4] * 120
    assert finished.left_running == []


@pytest.mark.slow
def test_a_run_shows_its_redis_its_progress_and_the_models_answers(finished):
    assert finished.stderr.count("using fakeredis") == 1
    assert "to score" in finished.stderr and "left" in finished.stderr
    assert "after:  aaaa" in finished.stdout


@pytest.mark.slow
def test_plain_transformers_loads_the_final_model(finished):
    final = finished.folder / "out/final"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "1."}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(ids["input_ids"], max_new_tokens=4)[0, -4:]) == "aaaa"


@pytest.mark.slow
def test_tensorboard_and_wandb_get_the_metrics(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(finished.folder / "out/tensorboard")).Reload()
    rewards = [line["reward/mean"] for line in step_lines(finished.folder)]
    assert [event.value for event in events.Scalars("reward/mean")] == pytest.approx(rewards)
    [history] = finished.folder.glob("out/wandb/offline-run-*/*.wandb")
    assert b"without_signal_share" in history.read_bytes()


@pytest.mark.slow
def test_a_finished_run_survives_the_same_command_a_changed_seed_and_a_mistaken_fresh_start(finished):
    with Commands(finished.folder) as commands:
        assert "has reached step 30" in commands.run("run", "config.yaml").stderr
        assert "seed is 1, but the run" in commands.run("run", "config.yaml", "seed=1", status=2).stderr
        commands.run("run", "config.yaml", "--fresh", "data.train=missing.jsonl", status=2)
    assert_finished(finished.folder, 30)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_roles_started_by_hand_finish_and_a_late_worker_takes_its_share(
    commands, tmp_path, tiny_model, redis_server, run_name
):
    write_project(tmp_path, tiny_model, run=run_name, redis={"url": redis_server.url})
    arguments = ["config.yaml", "rewards.letters.kwargs.seconds=0.04", "trainer.max_staleness=0", "trainer.steps=20"]
    roles = [commands.start(role, *arguments) for role in ("agent-worker", "trainer", "producer", "reward-worker")]
    wait_for(lambda: len(step_lines(tmp_path)) >= 1)
    disagreeing = commands.run("producer", *arguments, "trainer.groups_per_step=8", status=2)
    assert "trainer.groups_per_step is 8 here, but 4 in the run's trainer" in disagreeing.stderr
    roles.append(late := commands.start("reward-worker", *arguments))
    assert [role.wait() for role in roles] == [0] * 5, [role.log.read_text() for role in roles]

    lines = assert_finished(tmp_path, 20)
    assert {line["staleness/max"] for line in lines} == {0}
    assert max(line.get("log_prob_gap", 0) for line in lines) < 1e-4, "the sampler had each step's weights"
    assert list(scored_rows(tmp_path).values()) == [4] * 80
    workers = [call["worker"] for call in read_jsonl(tmp_path / "calls.jsonl")]
    since_it_joined = workers[workers.index(late.pid) :]
    assert 0.25 < since_it_joined.count(late.pid) / len(since_it_joined) < 0.75

    def cli(*command):
        return subprocess.check_output(["redis-cli", "-s", redis_server.socket, "--no-raw", *command], text=True)

    assert '"pool:default"' in cli("XINFO", "GROUPS", f"rs:{{{run_name}}}:trajectories")
    shown = cli("XRANGE", f"rs:{{{run_name}}}:scores", "-", "+")
    assert all(f'"{word}"' in shown for word in ("eval-20-5.0", "policy_version", "status", "scored", "reward"))
    assert all(redis_server.client.xlen(f"rs:{{{run_name}}}:{name}") < 100 for name in ("trajectories", "scores"))
    assert '"trainer"' not in cli("XINFO", "GROUPS", f"rs:{{{run_name}}}:trajectories"), "it would hold back trimming"
    assert "--fresh" in commands.run("trainer", *arguments, "output=elsewhere", status=2).stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_same_command_resumes_after_a_bug_ctrl_c_and_kill_9(commands, tmp_path, tiny_model):
    program("redis-server")
    write_project(tmp_path, tiny_model, redis={"lease": 2})
    arguments = ["run", "config.yaml", "rewards.letters.kwargs.seconds=0.01"]
    (tmp_path / "bug").touch()
    stopped = commands.run(*arguments, status=1).stderr
    assert "16 of the 16 samples of step 3 failed" in stopped and "return 1 / 0" in stopped
    assert commands.living() == []
    (tmp_path / "bug").unlink()

    for step, signal_number, status in ((6, signal.SIGINT, 130), (15, signal.SIGKILL, -9)):
        run = commands.start(*arguments)
        wait_for(lambda step=step, run=run: len(step_lines(tmp_path)) >= step or run.poll() is not None)
        run.send_signal(signal_number)
        assert run.wait() == status, run.log.read_text()
        wait_for(lambda: not commands.living(), seconds=0 if status == 130 else 10)

    shutil.rmtree(tmp_path / "out/redis")
    (tmp_path / "hold").touch()
    run = commands.start(*arguments, "rollout.workers=2")
    wait_for(lambda: len(step_lines(tmp_path)) >= 20)
    assert "another `rewardstream run` is at work" in commands.run(*arguments, status=2).stderr
    next(process for process in commands.living() if "reward-worker" in process.cmdline()).kill()
    next(process for process in commands.living() if "producer" in process.cmdline()).terminate()
    (tmp_path / "hold").unlink()
    assert run.wait() == 0, run.log.read_text()
    assert_finished(tmp_path, 30)
    rows = [row for _, row in scored_rows(tmp_path)]
    assert len(rows) == len(set(rows)) == 120, "each prompt belongs to one step"
    assert eval_lines(tmp_path)[-1]["eval/letters"] > 0.9


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.train=missing.jsonl", "there is no file"),
        ("data.eval=bad.jsonl", "bad.jsonl, line 2: no column 'prompt'"),
        ("rewards.more=math", "no column 'ground_truth'"),
        ("trainer.stpes=1", "Did you mean trainer.steps?"),
        ("rewards.letters.use=rewards.py:leters", "has nothing named 'leters'"),
        ("model.name=./missing", "model.name: cannot load"),
        ("output=.", "checkpoints exists, and was not written by a run"),
        ("redis.url=unix:///none?colour=red", "redis.url is not a URL"),
        ("redis.url=http://localhost", "redis.url is not a URL"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_one_message_before_any_model_loads(commands, tmp_path, tiny_model, argument, message):
    shutil.copytree(tiny_model, without_weights := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_project(tmp_path, without_weights, scoring={"workers": 2})
    write_jsonl(tmp_path / "bad.jsonl", [{"prompt": "a"}, {"question": "b"}])
    (tmp_path / "checkpoints").mkdir()
    lines = commands.run("run", "config.yaml", argument, status=2).stderr.splitlines()
    [line] = [line for line in lines if "using fakeredis" not in line]
    assert line.startswith("error: ") and message in line
    assert commands.living() == []


def test_the_trainer_and_the_agent_workers_split_the_cores_only_if_they_work_at_once():
    assert share_cores(16, agent_workers=2, lookahead=1) == (8, 4)
    assert share_cores(16, agent_workers=2, lookahead=0) == (16, 8)
    assert share_cores(2, agent_workers=1, lookahead=1) == (2, 2)
    assert share_cores(1, agent_workers=3, lookahead=1) == (1, 1)
