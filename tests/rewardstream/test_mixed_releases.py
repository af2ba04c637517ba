"""Clients and reward workers of release 0.1 beside today's, as real processes on one Redis."""

import json
import sys

import pytest

from infra.streams.keys import Keys
from tests.support.files import read_jsonl, write_code
from tests.support.processes import Commands, wait_for
from tests.support.release import unpack_release

pytestmark = pytest.mark.slow

REWARDS = """
    import json, os, pathlib, time

    def note(count):
        import infra.streams
        is_old = not pathlib.Path(infra.streams.__file__).with_name("shares.py").exists()
        with open(pathlib.Path(__file__).with_name("calls.jsonl"), "a") as calls:
            calls.write((json.dumps("old" if is_old else "new") + "\\n") * count)
        time.sleep(0.01 * count)

    def single(sample):
        note(1)
        return int(sample.response)

    def whole_group(samples):
        note(len(samples))
        return [int(sample.response) + 1000 * len(samples) for sample in samples]

    def for_trl(completions, **kwargs):
        note(len(completions))
        return [int(completion) for completion in completions]
"""
# The client scores batches until the file `enough` exists, and checks every score.
CLIENT = """
import pathlib, sys
import infra.streams
from rewardstream import Client, Sample

url, run, bonus, release = sys.argv[1:]
assert pathlib.Path(infra.streams.__file__).with_name("shares.py").exists() == (release == "new")
with Client.connect(url, run, patience=60) as client:
    while not pathlib.Path("enough").exists():
        scores = client.score([Sample(prompt=str(n // 7), response=str(n)) for n in range(70)])
        assert [score.reward for score in scores] == [n + int(bonus) for n in range(70)], scores
        print("batch", flush=True)
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {"old": unpack_release(tmp_path_factory.mktemp("release")), "new": {}}


@pytest.mark.parametrize(
    ("reward", "bonus", "first", "second"),
    [("single", 0, "old", "new"), ("whole_group", 7000, "new", "old"), ("for_trl", 0, "old", "new")],
)
def test_workers_are_replaced_under_clients_of_both_releases(
    releases, redis_server, run_name, tmp_path, reward, bonus, first, second
):
    write_code(tmp_path / "rewards.py", REWARDS)
    config = {"run": run_name, "redis": {"url": redis_server.url, "lease": 3}, "rewards": {"r": f"rewards.py:{reward}"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    def start_worker(release):
        return python.start("-m", "rewardstream", "reward-worker", "config.yaml", env=releases[release])

    def batches():
        assert all(client.poll() is None for client in clients), [client.log.read_text() for client in clients]
        return [client.log.read_text().count("batch") for client in clients]

    def both_clients_advance(by):
        before = batches()
        wait_for(lambda: all(now >= then + by for now, then in zip(batches(), before, strict=True)))

    with Commands(tmp_path, sys.executable) as python:
        leaving = start_worker(first)
        arguments = ("-c", CLIENT, redis_server.url, run_name, bonus)
        clients = [python.start(*arguments, release, env=env) for release, env in releases.items()]
        both_clients_advance(1)
        start_worker(second)
        wait_for(lambda: second in read_jsonl(tmp_path / "calls.jsonl"))
        mixed_from = len(read_jsonl(tmp_path / "calls.jsonl"))
        both_clients_advance(2)
        wait_for(lambda: first in read_jsonl(tmp_path / "calls.jsonl")[mixed_from:])
        leaving.terminate()
        assert leaving.wait(20) == 0
        both_clients_advance(1)
        (tmp_path / "enough").touch()
        assert [client.wait(60) for client in clients] == [0, 0], [client.log.read_text() for client in clients]
    keys = Keys(run_name)
    assert not redis_server.client.exists(keys.dead, keys.parts(keys.groups("default")))
    assert {fields[b"v"] for _, fields in redis_server.client.xrange(keys.trajectories)} == {b"1"}
