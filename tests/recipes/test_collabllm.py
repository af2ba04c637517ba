"""The CollabLLM recipe. Each test uses a copy in another folder, as a user would."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading

import pytest

from infra.messages.types import Row
from infra.settings.load import load_config
from rewardstream import Client, Sample
from tests.support.agents import SAMPLE_META, Script, rollouts
from tests.support.endpoint import Endpoint, says
from tests.support.files import read_jsonl, step_lines, write_jsonl
from tests.support.parts import ROOT, missing, peer_command, public_data
from tests.support.run import run_in_process


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield shutil.copytree(
        ROOT / "recipes/collabllm", tmp_path / "copy", ignore=shutil.ignore_patterns("*.jsonl", "runs")
    )
    for name in ("loop", "simulator", "prompts"):
        sys.modules.pop(name, None)


def prepare(recipe, problems, *options):
    return subprocess.run([sys.executable, recipe / "prepare.py", problems, *options], capture_output=True, text=True)


def user_turn(response):
    return says(json.dumps({"current_answer": "", "thought": "private", "response": response}))


def future(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def sample(futures, response="Which two numbers?", stop_reason="end", truth="4"):
    evidence = {} if futures is None else {"futures": futures, "futures_started": 3}
    known = {"prompt": "Help.", "ground_truth": truth, "extra": {"question": "2+2?"}}
    return Sample(**known, response=response, stop_reason=stop_reason, evidence=evidence)


def judge(text, _):
    """Give a scripted verdict that depends on the last turn, which shows that the judge is sent the whole future."""
    last = text.partition("\n</conversation>")[0].rpartition(": ")[2]
    if last == "rubbish":
        return says('{"thought": "", "accuracy": 1, "interactivity": 1,}')
    if '"accuracy" is 1' in text:
        return says(json.dumps({"thought": "", "accuracy": int(last == "It is 4")}))
    return says(json.dumps({"thought": "", "interactivity": {"It is 4": 0.9, "It is 5": 0.3}.get(last, 0.0)}))


def scores(recipe, url, samples, **weights):
    server = {"model": "m", "urls": [url]}
    rewards = {name: {"use": f"{recipe}/rewards.py:{name}", "weight": weight} for name, weight in weights.items()}
    for name in {"accuracy", "interactivity"} & set(weights):
        rewards[name]["server"] = server
    with Client.start(rewards, manager="collabllm") as client:
        return client.score(samples)


@pytest.mark.slow
def test_rewards_equal_values_worked_out_by_the_papers_formula(recipe):
    right, wrong, short = future("2 and 2", "Sure?", "Yes", "It is 4"), future("2 and 2", "It is 5"), future("Bye")
    samples = [
        sample([right, wrong, short]),
        sample([right]),
        sample([[], future("word " * 30_000, "It is 4")]),
        sample(None, stop_reason="length"),
        sample([]),
        sample(None),
        sample([right, future("a", "rubbish")]),
    ]
    with Endpoint(judge) as endpoint:
        found = scores(recipe, endpoint.url, samples, accuracy=1, interactivity=2, token_amount=-0.0001)
    expected = [1 / 3 + 2 * 0.4 - 0.0001 * (11 + 9 + 4) / 3, 1 + 1 - 0.0001 * 11, 0.5 + 2 * 0.45 - 1, -1]
    assert [score.reward for score in found[:4]] == pytest.approx(expected)
    assert [score.metrics["futures_completed"] for score in found[:3]] == pytest.approx([1, 1 / 3, 2 / 3])
    assert [(score.status, score.reward) for score in found[4:]] == [("failed", None)] * 3
    assert "no futures" in found[4].error and "unreadable reply: Invalid JSON" in found[6].error
    assert sum("rubbish" in str(request) for request in endpoint.requests) == 2 * 3
    assert {request["response_format"]["type"] for request in endpoint.requests} == {"json_schema"}


@pytest.mark.slow
def test_bleu_is_on_words_and_pass_rate_runs_the_last_code(recipe):
    if not shutil.which("bwrap"):
        missing("bubblewrap")
    truth = "the cat sat on the mat"
    documents = [sample([future("Go", text)], truth=truth) for text in ("the cat sat on a mat", "thecatsatonthemat")]
    expected = (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** (1 / 4)
    assert [score.reward for score in scores(recipe, "", documents, bleu=1)] == pytest.approx([expected, 0])
    first, better = (f"```python\ndef f(x):\n    return {body}\n```" for body in ("1", "x"))
    tests = ["assert f(1) == 1", "assert f(2) == 2"]
    [score] = scores(
        recipe, "", [sample([future("Fix", better, "Thanks", "Welcome"), []], first, truth=tests)], pass_rate=1
    )
    assert score.reward == (1 + 0.5) / 2


async def test_futures_are_concurrent_isolated_and_not_trained_on(recipe, real_model, redis_server):
    first_turns, breaks = threading.Barrier(12), iter([True])  # of every future of four samples

    def simulator(text, number):
        name = re.search(r"<question>\nsecret (\w+)", text)[1]
        if number < 12:
            first_turns.wait(20)
        if name == "lost":
            return says("not JSON")
        if name == "ragged" and "more on" in text and next(breaks, False):
            return 400, {}
        return user_turn("Enough [[TERMINATE CHAT]]" if name == "brief" else f"more on {name}")

    names = ["full", "brief", "ragged", "lost", "cut"]
    rows = [Row(prompt=f"about {name}", extra={"task": "t", "question": f"secret {name}"}) for name in names]
    policy = Script(real_model, lambda prompt: "word " * 200 if "about cut" in prompt else "Tell me more")
    with Endpoint(simulator) as endpoint:
        config = load_config(recipe / "config.yaml", [f"agents.collabllm.server.urls={endpoint.url}"])
        async with rollouts(real_model, redis_server.url, config) as runner:
            full, brief, ragged, lost, cut = await asyncio.gather(
                *(runner.run(SAMPLE_META, row, policy) for row in rows)
            )
    assert full.sample.evidence["futures"] == [future(*["more on full", "Tell me more"] * 2)] * 3
    assert brief.sample.evidence["futures"] == [future("Enough")] * 3
    assert len(ragged.sample.evidence["futures"]) == 2
    assert lost.status == "failed" and "failed in every future" in lost.error
    assert (cut.sample.stop_reason, cut.sample.evidence) == ("length", {})
    assert (full.sample.token_count, full.sample.messages[-1]["content"]) == (4, "Tell me more")
    assert not re.search("secret|private", "".join(policy.prompts))
    assert all(len(set(re.findall("full|ragged|lost", r["messages"][0]["content"]))) <= 1 for r in endpoint.requests)


def test_preparation_hides_the_question_and_names_a_bad_line(recipe, tmp_path):
    (problems := tmp_path / "p.jsonl").write_text('\ufeff{"Problem": "What is 17 plus 25?", "answer": 42}\r\n\r\n')
    assert prepare(recipe, problems).returncode == 0
    [row] = read_jsonl(recipe / "train.jsonl")
    assert (row["question"], row["ground_truth"]) == ("What is 17 plus 25?", 42) and "25" not in str(row["prompt"])
    problems.write_text('\n{"problem": "a"}\n')
    assert "line 2 is not" in prepare(recipe, problems).stderr


def test_the_core_never_names_the_recipe():
    packages = ("infra", "producers", "agent_workers", "reward_workers", "trainer", "rewardstream")
    sources = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert sources and not [path for path in sources if "collab" in path.read_text().lower()]


@pytest.mark.slow
def test_a_copy_is_checked_and_trains_with_a_scripted_simulator_and_judge(
    recipe, commands, tmp_path, tiny_model, redis_server
):
    def answer(text, number):
        verdict = {"thought": "", "accuracy": number % 2, "interactivity": number % 5 / 4}
        return user_turn("abc") if "You play" in text else says(json.dumps(verdict))

    prepare(recipe, write_jsonl(tmp_path / "p.jsonl", [{"problem": f"a b {n} c", "answer": n} for n in range(9)]))
    with Endpoint(answer) as endpoint:
        users = ("agents.collabllm", "rewards.accuracy", "rewards.interactivity")
        overrides = [f"model.name={tiny_model}", *(f"{user}.server.urls={endpoint.url}" for user in users)]
        assert "scored: '0': accuracy" in commands.run("check", recipe / "config.yaml", *overrides).stdout
        run_in_process(recipe / "config.yaml", redis_server, *overrides, f"output={tmp_path / 'out'}")
    assert [(line["samples/failed"], line["metrics/futures_completed"]) for line in step_lines(tmp_path)] == [
        (0, 1)
    ] * 2
    assert all(line["grad_norm"] > 0 for line in step_lines(tmp_path))


@pytest.mark.vllm
@pytest.mark.timeout(3000)
def test_it_trains_with_real_models(recipe, commands, tmp_path, real_model):
    (shim := tmp_path / "vllm").write_text(f'#!/bin/sh\nshift\nexec {shlex.join(peer_command("TEST_VLLM"))} "$@"\n')
    shim.chmod(0o755)
    prepare(recipe, public_data("math500.jsonl"), "--max-characters", "400")
    commands.run("run", recipe / "config.yaml", "output=out", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    lines = step_lines(tmp_path)
    print(json.dumps(lines, indent=1))
    assert [line["samples/failed"] for line in lines] == [0, 0]
    assert all(line["metrics/futures_completed"] >= 0.8 and line["grad_norm"] > 0 for line in lines)
