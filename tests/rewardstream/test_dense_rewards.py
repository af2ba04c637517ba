"""`PerTurn` and `PerToken`, from a reward's process to the trainer's loss."""

import json
import shutil

import pytest

from infra.errors import InputError
from infra.messages.codec import encode
from infra.messages.types import SampleMeta, Trajectory
from infra.settings.load import load_config
from infra.streams.broker import Broker
from reward_workers.results import from_return
from reward_workers.scorer import PendingSample
from rewardstream import Client, PerToken, PerTurn, Sample
from tests.support.files import read_jsonl, step_lines, write_code, write_project
from tests.support.rewards import started_scorer
from tests.support.run import InProcessRun

CODE = """
    import json, pathlib
    import numpy as np
    from infra.messages.reward_values import TeacherRatios
    from rewardstream import PerToken, PerTurn
    from tests.support.gateway import openai_client, user

    async def two_branches(chat):
        for _ in range(2):
            chat.reward(len(set((await chat.generate()).text)))
            chat.add("user", "b")
        async with openai_client(chat) as client:
            reply = await client.chat.completions.create(model="m", messages=[user("c")])
        chat.reward(len(set(reply.choices[0].message.content or "")))

    def lengths(sample):
        return {"score": PerTurn(sample.reply_lengths), "turns": sample.reply_count}

    def ids(sample, tokens):
        return PerToken(tokens.ids[tokens.mask])

    def uniform_teacher(samples, tokens):
        return [TeacherRatios(-3 - each.log_probs) for each in tokens]

    def ones(sample):
        return PerToken([1] * sample.token_count)

    def one_plus(rewards):
        return sum(rewards.values()) + 1

    def noting(log_probs, advantages, teacher_log_probs):
        with open(pathlib.Path(__file__).with_name("losses.jsonl"), "a") as file:
            print(json.dumps([advantages.tolist(), teacher_log_probs.tolist()]), file=file)
        return -advantages * log_probs
"""
SAMPLE = Sample(response="a", token_count=3, reply_lengths=[1, 2])


@pytest.mark.parametrize(
    ("returned", "error"),
    [
        (PerTurn([1]), "returned a PerTurn of 1 values, and the sample has 2 replies"),
        (PerToken([1, 2]), "returned a PerToken of 2 values, and the sample has 3 sampled tokens"),
        (PerTurn([1, float("nan")]), "value 2 is nan, not a finite number"),
        (PerToken([1, "2", 3]), "value 2 is '2'"),
        (PerToken([1, 2, None]), "value 3 is None"),
        (PerToken([1e39, 2, 3]), "value 1 is 1e+39"),
    ],
)
def test_a_wrong_length_or_value_fails_the_sample(returned, error):
    result = from_return(returned, sample=SAMPLE)
    assert result.value is None and error in result.error


@pytest.mark.slow
async def test_the_manager_sees_the_sum_of_turns_and_no_token_values_and_a_cache_keeps_them(
    tmp_path, redis_server, run_name
):
    file = write_code(tmp_path / "dense.py", CODE)
    rewards = {"turns": {"use": f"{file}:lengths", "weight": 2, "cache": True}, "tokens": {"use": f"{file}:ones"}}
    scores = []
    async with (
        Broker(redis_server.url, run_name) as broker,
        started_scorer(broker, rewards=rewards, scoring={"manager": f"{file}:one_plus"}) as scorer,
    ):
        for kind in ("train", "train", "client"):
            trajectory = Trajectory(meta=SampleMeta(id="t", kind=kind), sample=SAMPLE)
            await scorer.score([[PendingSample(trajectory, scores.append)]])
    first, cached, for_a_client = scores
    assert (first.reward, first.rewards, first.parts.per_turn) == (4, {"turns": 3, "tokens": 1}, [2, 4])
    assert cached == first and first.metrics == {"turns": 2}
    assert (for_a_client.reward, encode(for_a_client)[b"v"], encode(first)[b"v"]) == (4, b"1", b"2")


@pytest.mark.slow
def test_a_client_is_told_that_a_reward_needs_tokens(tmp_path):
    with Client.start({"ids": f"{write_code(tmp_path / 'dense.py', CODE)}:ids"}) as client:
        [score] = client.score([SAMPLE])
    assert score.status == "failed" and "reads tokens, which only a run has" in score.error


def test_a_group_of_one_is_refused_if_no_reward_can_score_tokens(tmp_path):
    with pytest.raises(InputError, match="a group of 1 has no baseline"):
        load_config(write_project(tmp_path, "model", rollout={"group_size": 1}, rewards={"math": "math"}))


@pytest.mark.slow
async def test_values_from_three_pools_reach_the_loss_of_a_tree_and_a_replay_repeats_them(
    tmp_path, tiny_model, redis_server, run_name
):
    write_code(tmp_path / "dense.py", CODE)
    rewards = {
        "outcome": "environment",
        "lengths": {"use": "dense.py:lengths", "weight": 0.5, "pool": "turns"},
        "ones": {"use": "dense.py:ones", "weight": 0.25, "pool": "turns"},
        "teacher": {"use": "dense.py:uniform_teacher", "weight": 0, "pool": "teacher", "scope": "sample"},
    }
    trainer = {"steps": 2, "groups_per_step": 1, "credit": "turn", "discount": 0.5, "max_staleness": 0}
    trainer |= {"advantage": "dr_grpo", "loss": "dense.py:noting", "learning_rate": 0.01}
    run = InProcessRun(tmp_path, tiny_model, redis_server, run_name)
    sections = {"agents": {"tree": "dense.py:two_branches"}, "rewards": rewards, "trainer": trainer}
    run.configure(range(4), **sections)
    journal = tmp_path / "out/journal"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.checkpoints.journal.Journal.delete_through", lambda *_: None)
        await run.train()

    expected = []
    for rows in map(run.archive, (1, 2)):
        assert all(len(row["branches"]) == 2 for row in rows)
        values = [[a + b / 2 for a, b in zip(row["turn_rewards"], row["reply_lengths"], strict=True)] for row in rows]
        assert [row["per_turn"] for row in rows] == values
        returns = [[a + b / 2 + c / 4, b + c / 2, c] for a, b, c in values]
        means = [sum(column) / 4 for column in zip(*returns, strict=True)]
        for row, own in zip(rows, returns, strict=True):
            expected.append([own[t] - means[t] + 0.25 for t in range(3) for _ in range(row["reply_lengths"][t])])
    seen = read_jsonl(tmp_path / "losses.jsonl")[1:]  # The first call is the trial at the start.
    assert sorted(advantages for advantages, _ in seen) == sorted(expected)
    assert all(teacher == pytest.approx([-3] * len(teacher)) for _, teacher in seen)
    assert [(line["reward/ones"], line["groups/with_signal"]) for line in step_lines(tmp_path)] == [(1, 1)] * 2

    # Without its checkpoint, the run replays both steps from the journal, with the credit that they had.
    assert len(list(journal.iterdir())) == 2
    for name in ("checkpoints", "final"):
        shutil.rmtree(tmp_path / "out" / name)
    (tmp_path / "losses.jsonl").unlink()
    run.configure(range(4), "trainer.credit=sample", "trainer.steps=3", **sections)
    await run.train()
    assert sorted(map(json.dumps, read_jsonl(tmp_path / "losses.jsonl")[1:9])) == sorted(map(json.dumps, seen))


@pytest.mark.slow
def test_check_gives_made_up_tokens_to_a_reward_that_reads_them(commands, tmp_path, tiny_model):
    write_code(tmp_path / "dense.py", CODE.replace("from tests.support.gateway import openai_client, user", ""))
    write_project(tmp_path, tiny_model, rewards={"ids": "dense.py:ids", "lengths": "dense.py:lengths"})
    assert "scored: 'I do not know.': ids 2, lengths 5" in commands.run("check", "config.yaml").stdout
