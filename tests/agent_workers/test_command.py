"""The loop `command`, with real programs."""

import asyncio
import json
import signal
import sys
from dataclasses import replace

import psutil
import pytest

from infra.errors import InputError, ServerError
from infra.messages.types import Row
from infra.models.chat import PromptEncoder
from infra.settings.load import load_config
from infra.settings.schema import RolloutSettings
from rewardstream.check.dry_run import dry_run_agents
from rewardstream.offline.rescore import rescore
from tests.support.agents import SAMPLE_META, Script, rollouts
from tests.support.files import read_jsonl, step_lines, write_code, write_project
from tests.support.gateway import assistant, user
from tests.support.processes import wait_for
from tests.support.run import InProcessRun

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
from urllib.request import Request, urlopen

def ask(question="a?", model="policy"):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": question}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    with urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)) as reply:
        return json.load(reply)["choices"][0]["message"]["content"] or ""

def leave_processes():
    deaf = ["sh", "-c", "trap '' TERM; sleep 600 & echo $! $$ >> pids"]
    subprocess.run(deaf, start_new_session=True)
    with open("pids", "a") as file:
        print(subprocess.Popen(["sleep", "600"]).pid, os.getpid(), os.getppid(), file=file)
"""
ROW = Row(prompt="a?", ground_truth={"é": 1}, data_source="sums", extra={"n": [1]})


@pytest.fixture(scope="module")
def encoder(real_model):
    return PromptEncoder(real_model, RolloutSettings())


def agent_with(folder, code, kwargs=None, **settings):
    (folder / "agent.py").write_text(PRELUDE + write_code(folder / "agent.py", code).read_text())
    return {"use": "command", "kwargs": {"run": [sys.executable, "agent.py"], **(kwargs or {})}, **settings}


@pytest.fixture
def run(real_model, encoder, tmp_path):
    async def run_program(code, kwargs=None, *, reply="Yes.", policy=None, count=None, rollout=None, **settings):
        agents = {"mine": agent_with(tmp_path, code, kwargs, **settings)}
        config = load_config(write_project(tmp_path, real_model, agents=agents, rollout=rollout or {}))
        async with rollouts(real_model, config=config, encoder=encoder) as runner:
            metas = [replace(SAMPLE_META, id=f"g.{n}") for n in range(count or 1)]
            done = await asyncio.gather(*(runner.run(meta, ROW, policy or Script(real_model, reply)) for meta in metas))
        return done if count else done[0]

    return run_program


def living(folder):
    pids = list(map(int, (folder / "pids").read_text().split()))
    assert len(pids) >= 5
    return [
        process
        for process in psutil.process_iter(["status"])
        if process.pid in pids and process.info["status"] != "zombie"
    ]


@pytest.mark.slow
async def test_a_program_on_both_sdks_needs_no_settings_and_its_last_line_is_the_evidence(run, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the user's own")
    monkeypatch.setenv("REWARDSTREAM_REDIS__URL", "redis://:secret@127.0.0.1:1")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    code = """
        import anthropic, openai
        request = {"model": "any", "messages": [{"role": "user", "content": "b?"}], "max_tokens": 9}
        said = [openai.OpenAI().chat.completions.create(**request).choices[0].message.content]
        said.append(anthropic.Anthropic().messages.create(**request).content[0].text)
        print("x" * 20_000_000, '\\n{"not": "the last line"}')
        seen = {"row": json.load(sys.stdin), "folder": os.getcwd(), "mode": os.environ["MODE"], "said": said}
        print(json.dumps(seen | {"has_secret": "secret@" in str(os.environ)}), end="\\r\\n\\n")
    """
    trajectory = await run(code, {"env": {"MODE": 3}})
    row = {"prompt": "a?", "ground_truth": {"é": 1}, "data_source": "sums", "extra": {"n": [1]}}
    expected = {"row": row, "folder": str(tmp_path), "mode": "3", "said": ["Yes."] * 2, "has_secret": False}
    assert (trajectory.error, trajectory.sample.evidence) == (None, expected)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ('Done.\n{"reward": 1}', "print(ask())"),
        ('{"reward":\n  1}', "print(json.dumps(json.loads(ask())))"),
        (r'{"code": "print(\'{\"reward\": 1}\')"}', """ask(); print('{"reward": 1}')"""),
        ('{"reward": <think>a</think>100}', "print(ask())"),
        (r'{"\u0072eward": 1e2}', "print(json.dumps(json.loads(ask())))"),
        ("a", "ask(); print('[' * 5000)"),
        ("a", "ask(); print('[1, 2]')"),
        ("a", "ask(); print('{\"reward\": 1}\\nBye.')"),
    ],
)
async def test_a_last_line_that_the_policy_wrote_or_that_is_no_object_is_no_evidence(run, reply, code):
    trajectory = await run(code, reply=reply)
    assert (trajectory.error, trajectory.sample.evidence) == (None, {})


async def test_the_policy_cannot_erase_a_punishment_by_writing_its_line(run):
    trajectory = await run("""ask(); print('{"reward": -1}')""", reply='<think>{"reward": -1}</think>No.')
    assert (trajectory.sample.evidence, trajectory.sample.turn_rewards) == ({}, [-1])


async def test_a_crash_fails_its_own_sample_and_keeps_the_conversation(run):
    code = """
        ask()
        try:
            os.mkdir("first")
        except FileExistsError:
            print("x" * 100_000, file=sys.stderr)
            raise KeyError("the agent's bug")
    """
    good, bad = sorted(await run(code, count=2), key=lambda trajectory: trajectory.status == "failed")
    assert (good.status, bad.status, bad.tokens) == ("generated", "failed", b"")
    assert "exited with status 1" in bad.error and bad.error.endswith('KeyError: "the agent\'s bug"')
    assert "Its standard error ends: Traceback" in bad.error, "the long line before it is left out whole"
    assert bad.sample.messages == [user("a?"), assistant("Yes.")] and "FileExistsError" not in bad.error[:60]


@pytest.mark.parametrize(
    ("code", "kwargs", "cause"),
    [
        ("sys.exit(3)", {}, "its program exited with status 3"),
        ("pass", {}, "it ended without a reply"),
        ("ask(model='a judge')", {"model": "policy"}, "HTTP Error 404"),
        ("", {"run": "no-such-program --flag"}, "cannot run 'no-such-program'"),
        ("ask(); print(json.dumps({'a': 'x' * 2**24}))", {}, "larger than the limit of 16 MiB"),
    ],
)
async def test_a_rollout_without_a_usable_result_fails_even_with_on_error(run, code, kwargs, cause):
    trajectory = await run(code, kwargs | {"on_error": -1})
    assert trajectory.status == "failed" and cause in trajectory.error


async def test_on_error_does_not_punish_the_policy_for_its_servers_fault(run, real_model):
    script = Script(real_model, "Yes.")

    async def fails_the_second_time(request):
        if script.prompts:
            raise ServerError("vLLM answered 500")
        return await script(request)

    trajectory = await run("ask(); ask()", {"on_error": -1}, policy=fails_the_second_time)
    assert (trajectory.status, trajectory.fixed_reward) == ("failed", None)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("pass", None),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by signal 9"),
        ("signal.signal(signal.SIGTERM, lambda *_: open('warned', 'w')); time.sleep(600)", "timed out after 3 s"),
    ],
)
@pytest.mark.slow
async def test_no_process_is_left_however_the_program_ends(run, tmp_path, ending, error):
    trajectory = await run(f"leave_processes(); ask(); {ending}", timeout=3 if "sleep" in ending else 60)
    assert error in trajectory.error if error else trajectory.error is None
    await asyncio.to_thread(wait_for, lambda: not living(tmp_path))
    assert (tmp_path / "warned").exists() == ("warned" in ending)


@pytest.mark.slow
async def test_concurrency_bounds_the_programs_and_their_wait_is_not_timed(run, tmp_path):
    code = """
        (mine := pathlib.Path(f"running-{os.getpid()}")).touch()
        ask()
        time.sleep(0.6)
        print(json.dumps({"running": len(list(pathlib.Path().glob("running-*")))}))
        mine.unlink()
    """
    trajectories = await run(code, count=12, concurrency=2, timeout=3.5)
    assert max(trajectory.sample.evidence["running"] for trajectory in trajectories) == 2


async def test_an_agent_is_sent_to_the_advertised_host(run):
    code = "ask(); print(json.dumps({'url': os.environ['ANTHROPIC_BASE_URL']}))"
    trajectory = await run(code, rollout={"gateway": {"advertised_host": "localhost"}})
    assert trajectory.sample.evidence["url"].rpartition(":")[0] == "http://localhost"


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [({"run": 5}, "run must be"), ({"env": ["a"]}, "env must map"), ({"on_error": "no"}, "must be a number")],
)
async def test_wrong_kwargs_are_refused_at_the_start(run, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        await run("", kwargs)


@pytest.mark.slow
async def test_a_run_trains_on_trees_and_on_error_is_the_reward_of_a_crash(
    tmp_path, tiny_model, redis_server, run_name
):
    code = """
        row = json.load(sys.stdin)["extra"]["row"]
        reply = ask("b?") + ask()
        if row == 1 or (row == 2 and len(set(reply)) % 2):
            raise ValueError("a malformed reply")
        print(json.dumps({"reward": len(set(reply)) / 8}))
    """
    training = InProcessRun(tmp_path, tiny_model, redis_server, run_name)
    agents = {"mine": agent_with(tmp_path, code, {"on_error": -2}), "strict": agent_with(tmp_path, code)}
    rows = [{"row": row, "agent_name": name} for row, name in ((0, "mine"), (2, "mine"), (1, "mine"), (1, "strict"))]
    rewards = {"outcome": "environment", "short": {"use": "length", "weight": 10}}
    training.configure(rows, "trainer.steps=1", "data.shuffle=false", agents=agents, rewards=rewards)
    await training.train()

    archived = training.archive(1)
    assert len(archived) == 12 and all(len(row["branches"]) == 2 for row in archived)
    for row in archived:
        crashed = row["stop_reason"] == "error"
        assert row["score"]["reward"] == -2 if crashed else row["score"]["reward"] > 9
        assert row["score"]["rewards"]["outcome"] == row["evidence"]["reward"]
        assert crashed == ("a malformed reply" in (row["score"]["error"] or ""))
    assert [row["stop_reason"] == "error" for row in (*archived[:4], *archived[8:])] == [False] * 4 + [True] * 4
    [line] = step_lines(tmp_path)
    assert (line["samples/failed"], line["updates/made"]) == (4, 1) and line["log_prob_gap"] < 1e-4
    assert line["response/crashed"] == sum("fixed_reward" in row for row in archived) / 12 >= 1 / 3
    report = await rescore(training.config, [], print)
    assert report["compared"] == 12 and report["mean_after"] == pytest.approx(report["mean_before"])
    failures = read_jsonl(tmp_path / "out/failures/000001.jsonl")
    assert [[branch[0] for branch in failure["branches"]] for failure in failures] == [[user("b?"), user("a?")]] * 4


async def test_check_accepts_a_crash_that_has_an_on_error(tmp_path, real_model, capfd):
    agents = {"mine": agent_with(tmp_path, "int(ask())", {"on_error": -1})}
    config = load_config(write_project(tmp_path, real_model, agents=agents))
    samples = await dry_run_agents(config, [(ROW, "4"), (ROW, "No idea.")])
    assert [sample.response for sample in samples] == ["4"]
    assert "'No idea.' gets the agent's on_error" in capfd.readouterr().err


@pytest.mark.slow
def test_no_process_outlives_a_run_that_is_killed(commands, tmp_path, tiny_model):
    agent = agent_with(tmp_path, "leave_processes(); open('ready', 'w'); time.sleep(600)", concurrency=1)
    write_project(tmp_path, tiny_model, agents={"mine": agent})
    process = commands.start("run", "config.yaml")
    wait_for(lambda: (tmp_path / "ready").exists() or process.poll() is not None)
    assert len(living(tmp_path)) == 4, json.dumps(process.log.read_text())
    process.send_signal(signal.SIGKILL)
    wait_for(lambda: not living(tmp_path))
