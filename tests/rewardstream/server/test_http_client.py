"""`Client` over HTTP."""

import asyncio
import datetime
import socket

import numpy as np
import pytest

from rewardstream import Client, InputError, Sample
from tests.support.processes import Commands, eventually
from tests.support.serving import ScoringServer, write_config


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    rewards = {
        "act": "rewards.py:act",
        "gated": "rewards.py:gated",
        "rank": {"use": "rewards.py:rank", "scope": "group"},
    }
    serve = {"max_samples": 100, "tokens": {"red": "a-token"}}
    with Commands(folder) as commands:
        yield ScoringServer(commands, write_config(folder, rewards=rewards, scoring={"workers": 1}, serve=serve))


def connect(server, **options):
    return Client.connect(server.url, **{"token": "a-token", **options})


def test_a_reward_sees_every_field_of_a_sample(server):
    fields = {"prompt": "q", "ground_truth": ["4"], "data_source": "d", "evidence": {"e": 1}, "token_count": 2}
    fields |= {"stop_reason": "end", "step": 3, "starts_in_thought": True, "turn_rewards": [0.5]}
    extra = {"prompt": "another", "id": np.int64(7), "day": datetime.date(2020, 1, 2), "gap": float("nan")}
    sample = Sample(response="{'score': 1, 'seen': repr(sample)}", extra=extra, **fields)
    with connect(server, rewards=["act"]) as client:
        [score] = client.score([sample])
        assert client.score([]) == []
    sample.extra |= {"id": 7, "day": "2020-01-02"}
    assert (score.rewards, score.metrics) == ({"act": 1}, {"seen": repr(sample)})


@pytest.mark.slow
def test_a_call_beyond_the_servers_limit_is_split_between_groups_and_waits_for_room(server):
    samples = [Sample(prompt=f"q{n // 7}", response=f"{-n % 7} + {n}") for n in range(1, 421)][6:-1]
    with connect(server) as client:
        scores = client.score(samples)
    assert [score.rewards["act"] for score in scores] == [eval(sample.response) for sample in samples]
    assert [score.rewards["rank"] for score in scores] == [int(sample.response[0]) for sample in samples]
    assert server.metric("requests_total", team="red", code="429") > 0


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"response": "1"}, "expected a Sample"),
        (Sample(extra={"f": print}), "cannot be sent"),
        (Sample(data_source=7), "data_source"),
    ],
)
def test_a_sample_that_cannot_be_sent_is_named_by_its_place_in_the_call(server, sample, message):
    with connect(server) as client, pytest.raises(InputError, match=f"^sample 256: .*{message}"):
        client.score([*[Sample(response="1")] * 256, sample])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": "wrong"}, "401: no team has this token"),
        ({"token": None}, "401: this server needs your team's token"),
        ({"token": "a\nb"}, "only printable ASCII"),
        ({"rewards": ["math"]}, "400: `rewards`: there is no reward 'math'"),
        ({"rewards": "act"}, "must be a list of names"),
        ({"run": "shared"}, "own config names its run"),
    ],
)
def test_a_mistake_in_the_settings_is_raised_at_once(server, options, message):
    with pytest.raises(InputError, match=message), connect(server, **options) as client:
        client.score([Sample(response="1")])


@pytest.mark.slow
async def test_a_slow_reward_uses_up_no_patience_and_a_cancelled_call_hangs_up(server, tmp_path):
    sample = Sample(response="1", extra={"gate": str(tmp_path / "gate")})
    hung_up = server.metric("requests_total", team="red", code="499")
    with connect(server, patience=2, rewards=["gated"]) as client:
        kept, dropped = (asyncio.ensure_future(client.ascore([sample])) for _ in range(2))
        await eventually(lambda: server.metric("open_samples", team="red") == 2)
        dropped.cancel()
        await eventually(lambda: server.metric("requests_total", team="red", code="499") == hung_up + 1)
        await asyncio.sleep(3)
        (tmp_path / "gate.open").touch()
        assert (await kept)[0].reward == 1


@pytest.mark.parametrize(("listens", "cause"), [(False, "cannot be reached"), (True, "is silent")])
def test_a_server_that_is_down_or_hangs_fails_the_samples_after_the_patience(listens, cause, caplog):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        with Client.connect(f"http://127.0.0.1:{dead.getsockname()[1]}", patience=0.4) as client:
            scores = client.score([Sample(response="1")] * 3000)
    assert len(scores) == 3000 and {(score.status, score.reward) for score in scores} == {("failed", None)}
    assert "gave up after 0.4 s" in scores[-1].error and cause in scores[-1].error
    assert [cause in message for message in caplog.messages] == [True] * (not listens)
