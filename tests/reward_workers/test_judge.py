"""The judge and the router, in real workers, against scripted servers and a real one."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest

from rewardstream import Client, InputError, RunError, Sample
from tests.support import endpoint
from tests.support.endpoint import Endpoint, says
from tests.support.files import write_code
from tests.support.processes import wait_for


def judge(*servers, timeout=30, limits=None, **kwargs):
    server = {"model": "m", "urls": [getattr(server, "url", server) for server in servers], **(limits or {})}
    return {"j": {"use": "judge", "timeout": timeout, "server": server, "kwargs": {"template": "{response}", **kwargs}}}


def scores_of(rewards, responses, **options):
    with Client.start(rewards, **options) as client:
        return client.score([Sample(response=response) for response in responses])


def echo(text, _):
    return says(text)


def test_the_template_is_filled_once_and_tokens_are_counted(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret-key")
    template = 'Q: {prompt} A: {response} Key: {ground_truth} {rubric}. Reply as {"score": 7}'
    with Endpoint(lambda *_: says('```json\n{"why": "fine", "score": 8}\n```')) as server:
        rewards = judge(
            server.url + "/v1/",
            limits={"api_key_env": "JUDGE_KEY"},
            template=template,
            scale=[0, 10],
            request={"seed": 1},
        )
        with Client.start(rewards) as client:
            good = Sample(prompt="2+2?", response="{ground_truth}", ground_truth=4, extra={"rubric": "Be fair"})
            scored, lacking = client.score([good, Sample(response="4")])
    assert (scored.reward, scored.metrics["judge_prompt_tokens"], scored.metrics["judge_completion_tokens"]) == (
        0.8,
        30,
        5,
    )
    assert "the template has {ground_truth}" in lacking.error
    [request] = server.requests
    assert request == {
        "path": "/v1/chat/completions",
        "authorization": "Bearer secret-key",
        "model": "m",
        "seed": 1,
        "messages": [{"role": "user", "content": 'Q: 2+2? A: {ground_truth} Key: 4 Be fair. Reply as {"score": 7}'}],
    }


def test_the_verdict_is_read_from_the_judges_final_text_and_the_template_may_leave_thoughts_out():
    verdicts = {
        '<think>{"score": 1}</think>\n{"score": 0.5}': 0.5,
        'Maybe {"score": 1}.</think>{"score": 0.5}': 0.5,
        '{"why": "it has </think>, then <think>", "score": 0.5}': 0.5,
        '<think>{"score": 1}': None,
        '<think>{"score": 1}</think>': None,
    }
    listed = list(verdicts)
    with Endpoint(lambda text, _: says(listed[int(text)])) as server:
        scores = scores_of(judge(server, template="{final}"), [f"<think>Hm.</think>{n}" for n in range(len(listed))])
    assert [score.reward for score in scores] == list(verdicts.values())
    assert "no text apart from its thoughts" in scores[-1].error


@pytest.mark.parametrize(
    ("kwargs", "verdicts"),
    [
        (
            {},
            {
                '{"score": 0}': 0,
                "0.5": None,
                '{"score": "1"}': None,
                '{"score": 2}': None,
                '{"score": NaN}': None,
                "": None,
            },
        ),
        ({"pattern": r"\[\[(\S+)\]\]", "scale": [1, 5]}, {"Not [[1]] but [[4]]": 0.75, "[[nan]]": None, "4": None}),
        ({"pattern": r"Verdict: (\w+)", "labels": {"yes": 1, "no": 0}}, {"Verdict: YES": 1, "Verdict: maybe": None}),
    ],
)
def test_an_unreadable_verdict_is_asked_for_again_and_is_never_a_number(kwargs, verdicts):
    with Endpoint(echo) as server:
        scores = scores_of(judge(server, **kwargs), verdicts)
    assert [score.reward for score in scores] == list(verdicts.values())
    for score in scores:
        assert score.metrics["judge_prompt_tokens"] == (60 if score.status == "failed" else 30)
        assert score.status == "scored" or "unreadable verdict" in score.error


@pytest.mark.parametrize(
    "retry_after", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)], ids=["seconds", "date"]
)
@pytest.mark.slow
def test_retry_after_is_honoured_and_does_not_count_as_time(retry_after):
    with Endpoint(lambda text, n: (429, {}, {"Retry-After": retry_after()}) if n < 2 else says(text)) as server:
        [score] = scores_of(judge(server, timeout=0.5), ['{"score": 0.8}'])
    assert score.reward == 0.8
    assert server.times[2] - server.times[0] >= 2


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.slow
def test_a_judge_that_never_answers_fails_a_client_in_the_end_and_says_why(status):
    with Endpoint(lambda *_: (status, {"error": "busy"})) as server:
        [score] = scores_of(judge(server, timeout=0.5), ["a"], patience=2)
    assert (score.status, score.reward) == ("failed", None)
    assert "gave up after 2.5 s" in score.error and f"answered {status}" in score.error


@pytest.mark.slow
def test_a_request_that_is_at_fault_fails_alone_and_an_outage_fails_none():
    outage = threading.Event()

    def answer(text, _):
        if text == "silence":
            time.sleep(3)
        if outage.is_set() or text == "500":
            return 500, {}
        return (400, {"error": "too long"}) if text == "400" else says(text)

    with Endpoint(answer) as server, Client.start(judge(server, timeout=1)) as client:
        scores = client.score([Sample(response=text) for text in ("400", "500", '{"score": 1}', "silence")])
        assert [score.reward for score in scores] == [None, None, 1, None]
        assert "too long" in scores[0].error and "answered 500" in scores[1].error and "timed out" in scores[3].error
        outage.set()
        threading.Timer(3, outage.clear).start()
        assert [score.reward for score in client.score([Sample(response='{"score": 1}')] * 5)] == [1] * 5


@pytest.mark.parametrize("status", [401, 404])
def test_a_wrong_key_or_model_stops_the_work_and_the_key_is_not_shown(status, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret-key")
    with Endpoint(lambda *_: (status, {"error": "secret-key is wrong"})) as server, pytest.raises(RunError) as raised:
        scores_of(judge(server, limits={"api_key_env": "JUDGE_KEY"}), ["a"])
    assert f"answered {status}" in str(raised.value) and "secret-key" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_workers_of_two_runs_keep_to_one_limit_and_share_it_evenly(commands, redis_server, run_name, tmp_path):
    """The run `large` has two workers, and `small` has one. No sample fails for the time that it has waited."""

    def slow_at_first(text, number):
        time.sleep(0.7 if number < 12 else 0)
        return says(text)

    def score_on(run):
        with Client.connect(redis_server.url, f"{run_name}-{run}") as client:
            return client.score([Sample(response=json.dumps({"score": 1, "run": run}))] * 40)

    with Endpoint(slow_at_first) as server, ThreadPoolExecutor() as threads:
        rewards = judge(server, timeout=2, limits={"requests_per_minute": 600, "concurrency": 4})
        rewards["j"]["concurrency"] = 10  # so that each of the workers gets some
        config = write_code(tmp_path / "c.yaml", json.dumps({"redis": {"url": redis_server.url}, "rewards": rewards}))
        runs = ["large", "large", "small"]
        workers = [commands.start("reward-worker", config, f"run={run_name}-{run}") for run in runs]
        wait_for(lambda: all("scoring with" in worker.log.read_text() for worker in workers))
        scores = [score for scores in threads.map(score_on, set(runs)) for score in scores]
    assert [score.reward for score in scores] == [1] * 80
    assert 20 <= sum("small" in request["messages"][-1]["content"] for request in server.requests[:50]) <= 30
    assert server.most_in_flight == 4
    ten, thirty = (sorted(b - a for a, b in zip(server.times, server.times[n:], strict=False)) for n in (10, 30))
    assert ten[3] >= 1 and thirty[0] >= 3, "a busy machine may make the mock record a few requests late"


@pytest.mark.slow
def test_a_limit_on_tokens_goes_by_what_was_really_spent():
    with Endpoint(echo) as server:
        scores = scores_of(
            judge(server, limits={"tokens_per_minute": 35 * 300}, request={"max_tokens": 50}), ['{"score": 1}'] * 8
        )
    assert [score.reward for score in scores] == [1] * 8
    assert server.times[-1] - server.times[0] >= 7 * 0.2


@pytest.mark.slow
def test_replicas_share_the_work_and_one_may_die():
    def slowly(text, _):
        time.sleep(0.2)
        return says(text)

    with Endpoint(slowly) as first, ThreadPoolExecutor() as threads:
        with Endpoint(slowly) as second:
            rewards = judge(first, second)
            rewards["j"]["concurrency"] = 20
            scoring = threads.submit(scores_of, rewards, [json.dumps({"score": n / 100}) for n in range(100)])
            wait_for(lambda: len(second.requests) >= 15)
        assert second.most_in_flight <= 12
        assert [score.reward for score in scoring.result()] == [n / 100 for n in range(100)]


@pytest.mark.slow
def test_a_frozen_replica_fails_no_sample():
    with Endpoint(echo) as healthy, Endpoint(lambda *_: time.sleep(30)) as frozen:
        assert [score.reward for score in scores_of(judge(healthy, frozen, timeout=1), ['{"score": 1}'] * 8)] == [1] * 8
    assert frozen.requests


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.slow
def test_a_bad_request_fails_even_in_a_process_that_has_had_no_good_one(status):
    with Endpoint(lambda text, _: (status, {}) if text == "bad" else says(text)) as server:
        rewards = judge(server)
        rewards["j"]["processes"] = 2
        with Client.start(rewards) as client:
            assert client.score([Sample(response='{"score": 1}')])[0].reward == 1
            scores = client.score([Sample(response="bad")] * 2)
    assert all(f"answered {status}" in score.error and "gave up" not in score.error for score in scores)


@pytest.mark.slow
def test_launched_replicas_are_healthy_before_the_first_request():
    rewards = judge(limits={"replicas": 2, "command": [sys.executable, "-P", endpoint.__file__]})
    assert len({json.loads(score.metrics["verdict"])["port"] for score in scores_of(rewards, "abcdef")}) == 2
    rewards["j"]["server"]["command"] = [sys.executable, "-c", "exit('no such model')"]
    with pytest.raises(RunError, match="exited with status 1\nno such model"):
        Client.start(rewards)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_function_for_verl_gets_a_working_router_and_tokenizer(tmp_path, tiny_model):
    code = """
        import json, urllib.request

        def compute_score(solution_str, reward_router_address, reward_model_tokenizer, **others):
            body = json.dumps({"messages": [{"content": solution_str}]}).encode()
            with urllib.request.urlopen(f"http://{reward_router_address}/v1/chat/completions", body) as reply:
                return len(reward_model_tokenizer.encode(json.load(reply)["choices"][0]["message"]["content"]))
    """
    use = f"{write_code(tmp_path / 'r.py', code)}:compute_score"
    with Endpoint(lambda text, n: (429, {}, {"Retry-After": "2"}) if n == 0 else says(text)) as server:
        reward = {"use": use, "timeout": 1, "server": {"model": str(tiny_model), "urls": server.url}}
        assert [score.reward for score in scores_of({"v": reward}, ["abc"])] == [3]
    with pytest.raises(InputError, match="it needs a `server`"):
        Client.start({"v": use})


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_real_server_with_a_real_model(real_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        real_model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    server = subprocess.Popen([*command, "--dtype", "float32"])
    try:
        template = "Is the following statement true? Answer yes or no.\n\n{response}"
        reading = {
            "pattern": r"(?i)\b(yes|no)\b",
            "labels": {"yes": 1, "no": 0},
            "request": {"max_tokens": 1, "temperature": 0},
        }
        rewards = judge(
            f"http://127.0.0.1:{port}/v1",
            timeout=120,
            limits={"model": real_model, "concurrency": 1},
            template=template,
            **reading,
        )
        scores = scores_of(rewards, ["Paris is in France.", "Cats are animals.", "Ice is hot."])
    finally:
        server.kill()
        server.wait()
    print(scores)
    assert any(score.status == "scored" for score in scores)
    for score in scores:
        assert score.metrics["judge_prompt_tokens"] > 20
        assert score.status == "failed" or ("yes" if score.reward else "no") in score.metrics["verdict"].lower()
