"""Rewards that differ only by floating-point rounding count as equal."""

import pytest

from tests.support.learning import make_groups, make_learner, settings_with, update
from tests.support.models import make_model
from trainer.algorithms.rounding import merge_close
from trainer.batches.selection import is_droppable
from trainer.reporting.metrics import pass_at, step_metrics


@pytest.mark.parametrize("rewards", [[0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0], [(0.1 + 0.2) * 1e9, 3e8 + 1e-7]])
def test_a_group_that_differs_only_by_rounding_has_no_signal(rewards):
    assert rewards[0] != rewards[1]
    groups = make_groups([3, 4], [rewards])
    assert not update(make_learner(make_model()), groups).changed
    assert step_metrics(1, groups, 2)["groups/with_signal"] == 0
    assert is_droppable(groups[0], settings_with(max_dropped=1))


def test_small_real_differences_are_kept():
    assert merge_close([1 + 1e-9, 0.1 + 0.2, 1e-9, 0.3, 1.0, 0.0]) == [1 + 1e-9, 0.3, 1e-9, 0.3, 1.0, 0.0]


def test_a_reward_that_rounds_to_just_below_the_pass_mark_passes():
    assert pass_at(1, [[0.7 + 0.2 + 0.1, 0.999]], 1.0) == 0.5
