"""A pool's fingerprint changes with every setting that can change a score, and with no other setting."""

import pytest

from tests.support.files import write_code
from tests.support.rewards import started_scorer

CODE = """
    def ranks(samples, bonus=0): ...
    def other(samples): ...
    def for_trl(completions, trainer_state, **columns): ...
    def budget(max_tokens): ...
"""
SERVER = {"model": "m", "urls": ["http://127.0.0.1:1"]}  # It is never called.


@pytest.fixture
def file(tmp_path):
    return write_code(tmp_path / "mine.py", CODE)


async def fingerprint(use, keys=(), **sections):
    async with started_scorer(rewards={"r": {"use": use, **dict(keys)}}, **sections) as scorer:
        return scorer.fingerprint


@pytest.mark.slow
async def test_each_key_of_a_reward_that_affects_scores_changes_the_fingerprint(file):
    variants = [
        {},
        {"data_sources": ["a"]},
        {"data_sources": ["a", "b"]},
        {"scope": "sample"},
        {"scope": "group"},
        {"weight": 2},
        {"timeout": 5},
        {"kwargs": {"bonus": 1}},
        {"use": f"{file}:other"},
        {"server": SERVER},
        {"server": SERVER | {"model": "n"}},
        {"server": SERVER | {"tokenizer": "t"}},
        {"server": SERVER | {"args": ["--revision=2"]}},
    ]
    assert len({await fingerprint(f"{file}:ranks", keys) for keys in variants}) == len(variants)


async def test_a_setting_of_the_run_changes_the_fingerprint_only_if_the_function_gets_it(file):
    data = {"train": "train.jsonl", "columns": {"ground_truth": "answer"}}
    variants = [{"trainer": {"steps": 1}}, {"trainer": {"steps": 2}}, {"trainer": {"steps": 2}, "data": data}]
    assert len({await fingerprint(f"{file}:for_trl", **sections) for sections in variants}) == 3
    assert len({await fingerprint(f"{file}:ranks", **sections) for sections in variants}) == 1


@pytest.mark.parametrize(("manager", "count"), [("dapo", 2), ("{}:budget", 2), ("weighted", 1)])
async def test_max_new_tokens_changes_the_fingerprint_if_the_manager_uses_it(file, manager, count):
    scoring = {"manager": manager.format(file)}
    assert len({await fingerprint("length", scoring=scoring, rollout={"max_new_tokens": n}) for n in (8, 9)}) == count


async def test_speed_settings_addresses_and_the_order_of_data_sources_leave_the_fingerprint_alone(file):
    first = {"data_sources": ["a", "b"], "server": SERVER}
    elsewhere = SERVER | {"urls": ["http://127.0.0.1:2"], "concurrency": 3}
    second = {"data_sources": ["b", "a"], "server": elsewhere, "processes": 2, "concurrency": 9, "batch_size": 4}
    assert await fingerprint(f"{file}:ranks", first) == await fingerprint(f"{file}:ranks", second)


@pytest.mark.parametrize(
    ("scoring", "released"),
    [
        ({}, "59d53f3564e6"),
        ({"manager": "dapo", "manager_kwargs": {"penalty": 2}}, "ed9e3fa28e39"),
        ({"manager": "dapo", "manager_kwargs": {"penalty": 2, "max_tokens": 9}}, "305b16e65ea6"),
        ({"manager": "{}:least"}, "6b7ddd447983"),
    ],
)
async def test_a_users_reward_with_default_settings_keeps_its_released_fingerprint(tmp_path, scoring, released):
    """Otherwise a run that resumes after an upgrade would score its waiting samples again."""
    file = tmp_path / "released.py"
    file.write_text("def one(sample):\n    return 1\n\ndef least(rewards):\n    return min(rewards.values())\n")
    scoring = scoring | {"manager": scoring.get("manager", "weighted").format(file)}
    assert await fingerprint(f"{file}:one", scoring=scoring) == released
