"""Starting and stopping servers, and what they leave in the Redis that they share with running workers."""

import asyncio
import signal
import socket
import subprocess

import psutil
import pytest

from infra.errors import InputError
from infra.settings.load import load_config
from infra.tasks import StopSignal
from rewardstream import Client, Sample
from rewardstream.server.command import serve_scoring
from tests.support.processes import have_ended, wait_for
from tests.support.serving import ScoringServer, answer_on, documented, write_config

TOKEN = "red-7c1f09a2b6d4e8f3"
GATED = {"use": "rewards.py:gated", "concurrency": 1}


@pytest.fixture
def config(tmp_path, redis_server, run_name):
    rewards = {"gated": GATED, "size": {"use": "rewards.py:size", "pool": "other"}}
    return write_config(tmp_path, run=run_name, redis={"url": redis_server.url}, rewards=rewards)


def start_workers(commands, config, *pools):
    return [commands.start("reward-worker", config, "--pool", pool) for pool in pools or ("default", "other")]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
async def test_a_host_beyond_loopback_is_refused_without_tokens_before_anything_listens(config, host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it must not listen"))
    with pytest.raises(InputError, match=r"needs a token for each team\. Set serve\.tokens"):
        await serve_scoring(load_config(config), host, 0, StopSignal())


async def test_a_port_that_is_taken_is_named(config):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}.*Choose another"):
            await serve_scoring(load_config(config), "127.0.0.1", port, StopSignal())


@pytest.mark.parametrize(
    ("tokens", "problem"),
    [
        ("{a: secret, b: 'other,secret'}", "the teams a and b have the same token"),
        ("{a: 'secret,'}", "a token of a is empty"),
        ("{a: 'Bearer secret'}", "has a space"),
        ("[secret]", "expected keys and values"),
        ("{a: [secret]}", "serve.tokens.a"),
    ],
)
def test_a_mistake_in_the_tokens_is_named_without_the_token(tmp_path, tokens, problem):
    (tmp_path / "c.yaml").write_text(f"serve:\n  tokens: {tokens}")
    with pytest.raises(InputError, match=f"c.yaml, line .*{problem}") as raised:
        load_config(tmp_path / "c.yaml")
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


def test_a_token_without_a_team_is_named_by_its_variable(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("")
    monkeypatch.setenv("REWARDSTREAM_SERVE__TOKENS", "secret")
    with pytest.raises(InputError, match=r"^variable REWARDSTREAM_SERVE__TOKENS: .*SERVE__TOKENS__NAME$") as raised:
        load_config(tmp_path / "c.yaml")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("token", ["0012", "12e45", "1.50", "a+b/c=="])
def test_a_token_keeps_its_spelling(tmp_path, monkeypatch, token):
    (tmp_path / "c.yaml").write_text(f"serve:\n  tokens:\n    a: {token}")
    assert load_config(tmp_path / "c.yaml").settings.serve.team_tokens == [("a", token)]
    (tmp_path / "c.yaml").write_text("")
    monkeypatch.setenv("REWARDSTREAM_SERVE__TOKENS__B", token)
    assert load_config(tmp_path / "c.yaml").settings.serve.team_tokens == [("b", token)]


@pytest.mark.slow
def test_a_caller_that_hangs_up_cancels_its_samples_and_no_token_reaches_redis(
    commands, config, redis_server, tmp_path
):
    start_workers(commands, config)
    server = ScoringServer(commands, config, token=TOKEN, env={"REWARDSTREAM_SERVE__TOKENS__RED": TOKEN})
    gate = tmp_path / "gate"
    connection = server.send({"samples": [{"response": str(n), "gate": str(gate)} for n in range(500)]})
    wait_for(gate.exists)
    stored = [(key, redis_server.client.dump(key)) for key in redis_server.client.scan_iter()]
    assert "red@" in str(stored) and TOKEN not in str(stored)
    connection.close()
    wait_for(lambda: server.metric("requests_total", team="red", code="499") == 1)
    assert server.metric("open_samples", team="red") == 0
    server.scores([{"response": "1"}], rewards=["size"])  # The cancellation reaches Redis before this request does.
    (tmp_path / "gate.open").touch()
    assert server.scores([{"response": "last"}])[0]["reward"] == 5
    assert len(gate.read_text().split()) < 20


@pytest.mark.slow
def test_a_request_waits_only_for_the_pools_of_its_rewards(commands, config, redis_server, run_name):
    start_workers(commands, config, "other")
    server = ScoringServer(commands, config, "rewards.newer.use=exact", "rewards.newer.pool=other")
    assert server.scores([{"response": "abc"}], rewards=["size"])[0]["rewards"] == {"size": 3}
    assert server.ask(path="/health").json["workers"]["default"] == 0
    with Client.connect(redis_server.url, run_name, rewards=["size"]) as client:
        assert client.score([Sample(response="ab")])[0].rewards == {"size": 2}

    start_workers(commands, config, "default")
    [score] = server.scores([{"response": "abc"}], rewards=["size", "newer"])
    assert score["status"] == "failed" and "config has no reward 'newer'" in score["error"]

    for headers in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
        assert server.ask({"samples": []}, headers=headers).status == 403
    assert server.ask({"samples": []}, headers={"Host": "[::1]:80"}).status == 200


@pytest.mark.slow
def test_on_sigterm_an_open_request_is_finished_and_nothing_is_left(commands, tmp_path):
    server = ScoringServer(commands, write_config(tmp_path, rewards={"gated": GATED}, scoring={"workers": 1}))
    connection = server.send({"samples": [{"response": "1", "gate": str(tmp_path / "gate")}]})
    wait_for((tmp_path / "gate").exists)
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.send_signal(signal.SIGTERM)

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    wait_for(refuses_connections)
    (tmp_path / "gate.open").touch()
    assert answer_on(connection).json["scores"][0]["reward"] == 1
    assert server.process.wait(30) == 0
    wait_for(lambda: have_ended(children), 10)


@pytest.mark.slow
async def test_a_call_outlives_its_server_and_an_upgrade_of_the_workers(commands, config, tmp_path):
    old_workers = start_workers(commands, config)
    server = ScoringServer(commands, config)
    gate = tmp_path / "gate"

    def replace_everything():
        wait_for(gate.exists)
        server.process.kill()
        server.process.wait()
        start_workers(commands, config)
        for worker in old_workers:
            worker.terminate()
        ScoringServer(commands, config, port=server.port)
        (tmp_path / "gate.open").touch()

    samples = [Sample(response="x" * n, extra={"gate": str(gate)}) for n in range(20)]
    with Client.connect(server.url) as client:
        scores, _ = await asyncio.gather(client.ascore(samples), asyncio.to_thread(replace_everything))
    assert [score.reward for score in scores] == list(range(1, 21))


@pytest.mark.slow
def test_after_a_switch_to_a_new_run_name_each_request_is_scored_by_one_version(
    commands, redis_server, run_name, tmp_path
):
    """This follows the guide to a shared service. The new version has another reward, in a pool of another name."""
    redis, gate, new_name = {"url": redis_server.url}, tmp_path / "gate", f"run={run_name}-2"
    config = write_config(tmp_path, run=run_name, redis=redis, rewards={"gated": GATED})
    [old_worker], old_server = start_workers(commands, config, "default"), ScoringServer(commands, config)
    open_request = old_server.send({"samples": [{"response": "abc", "gate": str(gate)}] * 5})
    wait_for(gate.exists)

    write_config(tmp_path, run=run_name, redis=redis, rewards={"size": {"use": "rewards.py:size", "pool": "new"}})
    commands.start("reward-worker", config, "--pool", "new", new_name)
    new_server = ScoringServer(commands, config, new_name)
    old_server.process.terminate()
    assert new_server.scores([{"response": "abc"}])[0]["rewards"] == {"size": 3}
    (tmp_path / "gate.open").touch()
    assert [score["rewards"] for score in answer_on(open_request).json["scores"]] == [{"gated": 1}] * 5
    assert old_server.process.wait(60) == 0
    old_worker.terminate()
    assert old_worker.wait(60) == 0

    clean_up = documented("sh", "--scan", "shared-service.md").replace("{shared}", f"{{{run_name}}}")
    assert redis_server.client.keys(f"rs:{{{run_name}}}:*")
    subprocess.run(
        clean_up.replace('-u "$REWARDSTREAM_REDIS__URL"', f"-s {redis_server.socket}"), shell=True, check=True
    )
    assert not redis_server.client.keys(f"rs:{{{run_name}}}:*")
    assert new_server.ask(path="/health").json["workers"] == {"new": 1}
