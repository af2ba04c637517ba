"""The choice of a step's groups, in a simulated run whose rollouts end in any order."""

from itertools import islice, takewhile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import ValidationError

from infra.settings.schema import TrainerSettings
from trainer.batches.position import Admission, Position
from trainer.batches.selection import admit_until, choose_batch


def simulate(settings, durations, droppable=()):
    """Play a run in which prompt n takes `durations[n]`, and an update takes no time.

    Returns each step's choice with the unused prompts and the finished ones, and the version that admitted each prompt.
    """
    position, now, ends, admitted_at, steps = Position(), 0, {}, {}, []
    for version in range(settings.steps):
        replacements = 0
        while True:
            limit = admit_until(version, position.used - version * settings.groups_per_step + replacements, settings)
            for number in range(len(ends), limit):
                ends[number], admitted_at[number] = now + durations[number % len(durations)], version
            unused = list(takewhile(limit.__gt__, position.unused()))
            finished = {number: number in droppable for number in unused if ends[number] <= now}
            choice = choose_batch(position, version, finished, settings)
            assert len(choice.dropped) >= replacements
            is_final = choice.is_ready and len(choice.dropped) == replacements
            steps += [(version, choice, unused, finished)] if len(choice.dropped) == replacements else []
            if is_final:
                break
            if len(choice.dropped) == replacements:
                now = min(ends[number] for number in unused if number not in finished)
            replacements = len(choice.dropped)
        position = position.after([*choice.kept, *choice.dropped], Admission(limit, version))
    assert position == Position(watermark=len(ends))
    return steps, admitted_at


@st.composite
def runs(draw):
    lookahead = draw(st.integers(0, 3))
    settings = TrainerSettings(
        steps=draw(st.integers(1, 14)),
        groups_per_step=draw(st.integers(1, 4)),
        lookahead=lookahead,
        max_staleness=lookahead + draw(st.integers(0, 5)),
        max_dropped=draw(st.integers(0, 3)),
    )
    durations = draw(st.lists(st.sampled_from([1, 1, 1, 2, 3, 7, 100]), min_size=1, max_size=23))
    return settings, durations, draw(st.sets(st.integers(0, 60)))


@given(runs())
def test_every_prompt_is_used_once_and_within_max_staleness(run):
    settings = run[0]
    steps, admitted_at = simulate(*run)
    taken = [(version, choice) for version, choice, *_ in steps if choice.is_ready]
    assert sorted(n for _, choice in taken for n in choice.kept + choice.dropped) == sorted(admitted_at)
    for version, choice in taken:
        assert len(choice.kept) == settings.groups_per_step and len(choice.dropped) <= settings.max_dropped
        assert all(version - admitted_at[number] <= settings.max_staleness for number in choice.kept + choice.dropped)


@given(runs())
@example((TrainerSettings(steps=9, groups_per_step=1, lookahead=3, max_staleness=5), [100, 100, 100, *[1] * 9], ()))
def test_a_step_waits_only_if_the_rest_could_not_be_trained_on_in_time(run):
    settings, size = run[0], run[0].groups_per_step
    steps, admitted_at = simulate(*run)
    for version, choice, unused, finished in steps if settings.lookahead < settings.max_staleness else ():
        assert choice.kept == [number for number in sorted(finished) if number not in choice.dropped][:size]
        if len(choice.kept) == size:
            rest = [admitted_at[n] + settings.max_staleness for n in unused if n not in choice.kept + choice.dropped]
            fits = all(sum(due <= version + k for due in rest) <= k * size for k in range(settings.max_staleness + 1))
            assert choice.is_ready == fits


@given(runs())
def test_with_equal_keys_the_steps_take_the_prompts_in_order(run):
    settings = run[0].model_copy(update={"max_staleness": run[0].lookahead})
    steps, admitted_at = simulate(settings, *run[1:])
    used = [n for _, choice, *_ in steps if choice.is_ready for n in sorted(choice.kept + choice.dropped)]
    assert used == sorted(admitted_at)


def test_more_overdue_prompts_than_a_step_takes_do_not_block_the_run():
    """That happens when a run is resumed with a lower `max_staleness`."""
    settings = TrainerSettings(steps=99, groups_per_step=1, lookahead=1, max_staleness=2)
    position = Position(watermark=0, done=tuple(range(3, 12)), admissions=(Admission(12, 0),))
    assert not choose_batch(position, 9, {1: False, 12: False}, settings).is_ready
    assert choose_batch(position, 9, {0: False}, settings) == ([0], [], True)


def test_a_position_forgets_what_is_behind_its_watermark():
    position = Position().after([1, 3], Admission(6, 0)).after([0, 6], Admission(8, 1))
    assert (position.watermark, position.stragglers, list(islice(position.unused(), 5))) == (
        2,
        (2, 4, 5),
        [2, 4, 5, 7, 8],
    )
    assert [position.admitted_at(number, 2) for number in (2, 5, 7, 8)] == [0, 0, 1, 2]
    assert position.after([2, 4, 5], Admission(10, 2)) == Position(7, (), (Admission(8, 1), Admission(10, 2)))


def test_a_lookahead_beyond_max_staleness_is_refused():
    with pytest.raises(ValidationError, match="`lookahead` is 2, so samples would be older than `max_staleness`"):
        TrainerSettings(steps=1, lookahead=2)
