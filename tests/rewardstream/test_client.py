"""`Client`, and its adapters for verl and TRL."""

import asyncio
import json
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from rewardstream import Client, InputError, RunError, Sample, Score
from tests.support.files import write_code
from tests.support.processes import eventually, have_ended, wait_for

REWARD = "import time\ndef act(sample): return eval(sample.response)"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    path = write_code(tmp_path_factory.mktemp("client") / "r.py", REWARD)
    with Client.start({"act": {"use": f"{path}:act", "timeout": 1}}, workers=2) as client:
        yield client


@pytest.fixture
def pool(commands, tmp_path, redis_server, run_name):
    write_code(tmp_path / "r.py", REWARD)
    config = {"run": run_name, "redis": {"url": redis_server.url}, "rewards": {"act": "r.py:act"}}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    return [commands.start("reward-worker", "c.yaml") for _ in range(2)]


def numbers(values):
    return [Sample(response=str(value)) for value in values]


@pytest.mark.slow
def test_a_client_may_be_started_on_one_thread_and_used_on_another_and_leaves_nothing():
    before = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor(1) as thread:
        client = thread.submit(Client.start, rewards={"math": "math"}, workers=2).result()
    with ThreadPoolExecutor(1) as thread, client:
        [score] = thread.submit(
            client.score, [Sample(response=r"\boxed{\frac{1}{3}}", ground_truth=r"\frac{1}{3}")]
        ).result()
        started = set(psutil.Process().children(recursive=True)) - before
    assert score == Score(status="scored", reward=1.0, rewards={"math": 1.0}, metrics={}, error=None)
    wait_for(lambda: have_ended(started), 5)
    with pytest.raises(RunError, match="closed"):
        client.score([])


@pytest.mark.slow
def test_threads_and_tasks_each_get_their_own_scores_and_time_limits_hold(client):
    async def many():
        return await asyncio.gather(*(client.ascore(numbers([n])) for n in range(3000)))

    with ThreadPoolExecutor(6) as threads:
        hanging = threads.submit(client.score, numbers(["time.sleep(99)"]))
        batches = [threads.submit(client.score, numbers(range(n, n + 1500))) for n in range(4)]
        assert [score.reward for [score] in asyncio.run(many())] == list(range(3000))
    assert [[score.reward for score in batch.result()] for batch in batches] == [
        list(range(n, n + 1500)) for n in range(4)
    ]
    assert hanging.result()[0].error == "act: timed out after 1 s"


async def test_a_cancelled_call_disturbs_no_other(client):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.ascore(numbers(["time.sleep(0.3) or 1"])), 0.05)
    assert [score.reward for score in await client.ascore(numbers([2]))] == [2]
    assert await client.ascore([]) == []


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"response": "1"}, "expected a Sample"),
        (Sample(response="x" * 2**24), "larger than the limit"),
        (Sample(extra={"f": print}), "cannot be sent"),
        (Sample(data_source=7), "data_source"),
    ],
)
def test_a_sample_that_cannot_be_sent_is_named(client, sample, message):
    with pytest.raises(InputError, match=f"sample 1.*{message}"):
        client.score([Sample(), sample])


def test_the_adapters_turn_a_failure_into_what_the_user_chose(client):
    def trl(on_failure):
        chat = [
            [{"role": "assistant", "content": text}] for text in ("sample.ground_truth + sample.step", "1 / 0", "None")
        ]
        state = type("State", (), {"global_step": 9})
        function = client.for_trl(on_failure=on_failure, ground_truth="answer")
        return function(
            prompts=[[{"role": "user", "content": "q"}]] * 3,
            completions=chat,
            answer=[1, 2, 3],
            image=[print] * 3,
            trainer_state=state,
        )

    def verl(response, on_failure):
        return asyncio.run(client.for_verl(on_failure=on_failure)("d", response, None, {"k": np.int64(5)}))

    assert (trl(None), trl(-1)) == ([11, None, None], [11, -1, None])
    assert verl("sample.extra['k']", -1) == {"score": 5, "failed": 0}
    assert verl("1 / 0", -1) == {"score": -1, "failed": 1}
    with pytest.raises(RunError, match=r"1 of 3 samples failed\. The first: act: ZeroDivisionError"):
        trl("raise")
    with pytest.raises(InputError, match="on_failure"):
        verl("1", None)


@pytest.mark.slow
def test_eight_clients_get_their_own_scores_while_a_ninth_is_killed(pool, redis_server, run_name, tmp_path):
    code = (
        "import sys; from rewardstream import Client, Sample\n"
        "url, run, first = sys.argv[1:]; wanted = range(int(first), int(first) + 500)\n"
        "client = Client.connect(url, run)\n"
        "while True:\n"
        "    assert [s.reward for s in client.score([Sample(response=str(n)) for n in wanted])] == list(wanted)\n"
        "    if first != '0': break"
    )

    def start(first):
        return subprocess.Popen([sys.executable, "-c", code, redis_server.url, run_name, str(first)], cwd=tmp_path)

    ninth = start(0)
    wait_for(lambda: redis_server.client.keys(f"*{run_name}*reply*"))
    eight = [start(1000 * n) for n in range(1, 9)]
    wait_for(lambda: len(redis_server.client.keys(f"*{run_name}*reply*")) > 1)
    ninth.kill()
    assert [process.wait() for process in (*eight, ninth)] == [0] * 8 + [-9]
    wait_for(lambda: redis_server.pending(f"rs:{{{run_name}}}:trajectories", "pool:default") == 0)
    [left] = redis_server.client.keys(f"*{run_name}*reply*")
    assert redis_server.client.ttl(left) > 0


@pytest.mark.slow
async def test_waiting_in_a_queue_that_moves_uses_up_no_patience(pool, redis_server, run_name):
    await eventually(lambda: all("scoring with" in worker.log.read_text() for worker in pool))
    with Client.connect(redis_server.url, run_name, patience=2) as client:
        calls = await asyncio.gather(*(client.ascore(numbers(["time.sleep(0.1) or 1"])) for _ in range(80)))
    assert [score.reward for [score] in calls] == [1] * 80


def test_a_reward_gets_long_kwargs_whole_and_a_path_as_text(tmp_path):
    path = write_code(tmp_path / "r.py", "def f(sample, rubric, file): return len(rubric + file)")
    with Client.start({"f": {"use": f"{path}:f", "kwargs": {"rubric": "a" * 300_000, "file": Path("abc")}}}) as client:
        assert [score.reward for score in client.score([Sample()])] == [300_003]


def test_no_setting_reaches_a_childs_command_line_or_environment(tmp_path):
    secret = secrets.token_hex(8)
    path = write_code(tmp_path / "r.py", "def f(sample, api_key): return float(sample.response == api_key)")
    before = set(psutil.Process().children(recursive=True))
    with Client.start({"f": {"use": f"{path}:f", "kwargs": {"api_key": secret}}}) as client:
        assert [score.reward for score in client.score([Sample(response=secret)])] == [1]
        children = set(psutil.Process().children(recursive=True)) - before
        visible = [f"{child.cmdline()} {child.environ()}" for child in children]
    assert any("reward-worker" in text for text in visible)
    assert not any(secret in text for text in visible)
