"""Advantages from rewards by turn and by token, on small cases that are worked out in full."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.messages.codec import decode, encode
from infra.messages.parts import RewardParts, as_floats
from infra.messages.tokens import Tokens
from infra.messages.totals import add_pools
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from rewardstream import Sample
from tests.support.learning import batch_of, settings_with
from trainer.batches.failures import FailureCheck
from trainer.batches.groups import ScoredTrajectory, has_signal
from trainer.batches.selection import is_droppable
from trainer.reporting.metrics import eval_metrics, step_metrics

META = SampleMeta(id="x", kind="train")


def played(lengths, per_turn=(), plain=0.0, per_token=(), is_alone=False, stores_lengths=True):
    """Return a scored sample whose replies have these lengths. One token of context precedes each reply."""
    mask = np.concatenate([[False, *[True] * length] for length in lengths])
    tokens = Tokens(np.ones(len(mask), "<i4"), mask, np.full(sum(lengths), -1, "<f4"))
    sample = Sample(reply_lengths=list(lengths) if stores_lengths else None, token_count=sum(lengths))
    names = ["dense"] if per_token else []
    parts = RewardParts(per_turn=list(per_turn), per_token=as_floats(per_token), token_rewards=names, is_alone=is_alone)
    score = ScoreMessage(meta=META, pool="p", status="scored", reward=plain + sum(per_turn), parts=parts)
    return ScoredTrajectory(
        Trajectory(meta=META, sample=sample, tokens=tokens.pack()), decode(ScoreMessage, encode(score))
    )


def advantages(group, **settings):
    [samples] = batch_of([group], **{"advantage": "dr_grpo"} | settings)
    return [sample.advantages.tolist() for sample in samples]


@pytest.mark.parametrize("stores_lengths", [True, False])
def test_the_example_in_the_manual(stores_lengths):
    """A returns 2 + (1 + 0 + 1), 2 + (0 + 2) and 2 + 4. B returns 0 + 1, 2, and A's 4. The means are 2.5, 3 and 5."""
    group = [played([1, 2, 1], [1, 0, 4], 2, stores_lengths=stores_lengths), played([2, 1], [0, 2])]
    assert advantages(group, credit="turn", discount=0.5) == [[1.5, 1, 1, 1], [-1.5, -1.5, -1]]
    assert advantages(group, discount=0.5) == [[2.5] * 4, [-2.5] * 3], "the totals are 7 and 2"


def test_each_turn_goes_through_the_advantage_function():
    """With a discount of 0, the returns are (1, 0, 0) and (0, 0, 6). RLOO subtracts the mean of the other two."""
    group = [played([1, 1], [1, 0]), played([1, 1], [0, 0]), played([1, 1], [0, 6])]
    assert advantages(group, credit="turn", discount=0, advantage="rloo") == [[1, -3], [-0.5, -3], [-0.5, 6]]


def test_a_sample_without_turn_values_has_its_whole_reward_in_every_turn():
    """The first sample returns 3 in all turns, and the second returns 1 and then 0."""
    group = [played([1, 1, 1], plain=3), played([1], [1])]
    assert advantages(group, credit="turn") == [[1, 1.5, 1.5], [-1]]


def test_a_sample_gains_nothing_by_taking_longer_to_win():
    group = [played([1] * 4, [0, 0, 0, 1]), played([1, 1], [0, 1]), played([1, 1], [0, 1])]
    assert not has_signal(group, 1.0)
    slow, quick, _ = advantages(group, credit="turn", discount=0.5)
    assert slow == pytest.approx([-0.25, -0.5, 0, 0]) and quick == pytest.approx([0.125, 0.25])


def test_the_mean_reward_and_the_pass_rate_leave_out_samples_that_have_only_token_values():
    group = [played([1], plain=1), played([1], per_token=[3], is_alone=True)]
    assert (step_metrics(1, [group], 1)["reward/mean"], step_metrics(1, [group[1:]], 1)["reward/mean"]) == (1, 0)
    assert eval_metrics(1, [group])["eval/pass@1"] == 1


def test_groups_of_one_without_token_values_stop_the_run():
    check, plain, dense = FailureCheck(0.5), [[played([1], plain=1)]], [[played([1], per_token=[1])]]
    reasons = [check.reason_to_stop("step", groups) for groups in (plain, plain, dense, plain, plain, plain)]
    assert reasons[:-1] == [None] * 5 and "rollout.group_size 1" in reasons[-1]


@given(st.lists(st.tuples(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(-3, 3)), min_size=2))
def test_without_turn_values_both_kinds_of_credit_are_the_same(samples):
    group = [played(lengths, plain=reward) for lengths, reward in samples]
    assert advantages(group, credit="turn", discount=0.3, advantage="grpo") == advantages(group, advantage="grpo")


def test_equal_totals_have_signal_only_under_credit_by_turn():
    group = [played([1, 1], [1, 0]), played([1, 1], [0, 1])]
    for credit, droppable in (("sample", True), ("turn", False)):
        assert is_droppable(group, settings_with(max_dropped=1, credit=credit)) == droppable
    assert not has_signal([played([1, 1], [0.1, 0.2], 0.3), played([1, 1], [0.1, 0.2], 0.1 + 0.2)], 0.9)


def test_token_values_are_added_and_stay_out_of_the_baseline():
    """The baseline is the mean of 1 and 3. The third sample has no reward of its own."""
    group = [played([2], plain=1, per_token=[0.5, -2]), played([1], plain=3), played([1], per_token=[8], is_alone=True)]
    assert advantages(group) == [[-0.5, -3], [1], [8]]


def test_token_values_need_no_group():
    group = [played([1, 1], plain=5, per_token=[1, 2])]
    assert advantages(group) == [[1, 2]] and has_signal(group)
    assert batch_of([[played([1], plain=5)]]) == []


def test_pools_add_up_their_parts():
    turns, tokens = played([1, 1], [1, 2], 4).score, played([1, 1], per_token=[1, 1], is_alone=True).score
    skipped = ScoreMessage(meta=META, pool="s", status="skipped")
    total = add_pools([turns, replace(turns, pool="q"), replace(tokens, pool="r"), replace(tokens, pool="t")])
    assert (total.reward, total.parts.per_turn, total.parts.per_token) == (14, [2, 4], as_floats([2, 2]))
    assert not total.parts.is_alone and add_pools([tokens, skipped]).parts.is_alone


def test_pass_rates_leave_out_token_values():
    trajectory, score = played([1], plain=1, per_token=[5])
    line = eval_metrics(0, [[ScoredTrajectory(trajectory, replace(score, rewards={"dense": 5, "right": 1}))] * 2])
    assert (line["eval/dense"], line["eval/right/pass@2"]) == (5, 1) and "eval/dense/pass@2" not in line
