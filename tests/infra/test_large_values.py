"""Taking a row's large values out and putting them back, also from the file beside an archive."""

import json
import random

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from infra.archive_values import with_large_values, write_large_values
from infra.errors import InputError
from infra.messages.large_values import LARGE_BYTES, LargeValues, take_out
from infra.messages.types import Row
from infra.messages.values import pack
from producers.data.samples import parse_labelled_sample, read_samples
from tests.support.files import write_jsonl

TESTS = random.Random(0).randbytes(10_000).hex()

texts = st.builds(lambda text, times: text * times, st.text(max_size=3), st.sampled_from([1, 300, 3000]))
values = st.recursive(
    st.none() | st.integers() | st.binary(max_size=4) | texts,
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2) | st.integers(0, 9), inner, max_size=3)
    ),
    max_leaves=8,
)
chats = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": texts}), min_size=1, max_size=4)


@given(texts | chats, values, st.dictionaries(st.text(max_size=2), values, max_size=3))
def test_every_row_comes_back_as_it_was(prompt, ground_truth, extra):
    row = Row(prompt=prompt, ground_truth=ground_truth, extra=extra).fields()
    small, large = take_out(row)
    assert (LargeValues(large.packed).restore(small) if large else small) == row


def test_a_row_without_large_values_stays_as_it_is():
    row = Row(prompt="a" * 4000, ground_truth="b" * 4000, extra={"c": "c" * 4000}).fields()
    assert take_out(row) == (row, None)


def test_small_fields_stay_and_a_ground_truth_that_verl_repeats_is_stored_once():
    extra = {"reward_model": {"style": "rule", "ground_truth": TESTS}, "topic": "sums"}
    small, large = take_out(Row(prompt="a?", ground_truth=TESTS, extra=extra).fields())
    assert small["extra"] == {"reward_model": {"style": "rule", "ground_truth": small["ground_truth"]}, "topic": "sums"}
    assert small["ground_truth"].startswith("<large value ") and TESTS[:100] in small["ground_truth"]
    assert len(zstandard.decompress(large.packed)) < 1.1 * len(TESTS)


@pytest.mark.parametrize(
    "tests", [list(range(10_000)), {str(n): n for n in range(5000)}, dict.fromkeys("ab", "c" * 3000)]
)
def test_many_small_parts_are_one_large_value(tests):
    assert len(pack(take_out(Row(prompt="a?", ground_truth=tests).fields())[0])) < 200


def test_a_conversation_loses_the_texts_of_a_large_prompt_and_keeps_the_rest():
    prompt = [{"role": "user", "content": TESTS[start : start + 600]} for start in range(0, 2 * LARGE_BYTES, 600)]
    small, large = take_out(Row(prompt=prompt).fields())
    reply = {"role": "assistant", "content": "b" * 9000}
    assert large.with_placeholders([*prompt, reply]) == [*small["prompt"], reply]
    assert len(pack(small)) < len(pack(prompt)) / 2


def test_a_reward_that_changes_its_tests_changes_no_other_sample():
    small, large = take_out(Row(prompt="a?", ground_truth=[[TESTS], {"a": []}]).fields())
    first, second = (large.restore(small)["ground_truth"] for _ in range(2))
    assert first.pop(0)[0] is second[0][0], "the text itself is in memory only once"
    first[0]["a"].append(1)
    assert second == large.restore(small)["ground_truth"] == [[TESTS], {"a": []}]


@pytest.mark.parametrize("packed", [b"", b"rubbish", zstandard.compress(b"\x01"), zstandard.compress(bytes(2**26))])
def test_damaged_or_huge_values_are_refused(packed):
    with pytest.raises(ValueError, match="large values cannot be read"):
        LargeValues(packed).restore({})


@pytest.fixture
def line(tmp_path):
    """A line of `000001.jsonl`, whose values come second in their file."""
    (_, first), (small, large) = (
        take_out(Row(prompt="a?", ground_truth=text).fields()) for text in ("b" * 5000, TESTS)
    )
    places = write_large_values(tmp_path / "000001.jsonl", [first, large, large])
    assert (tmp_path / "000001-large.zst").read_bytes() == first.packed + large.packed
    return json.loads(json.dumps(small | {"response": "c", "large": places[large.digest], "archive_format": 2}))


def test_some_lines_of_an_archive_can_be_scored_under_another_name(tmp_path, line):
    [(_, sample)] = read_samples(write_jsonl(tmp_path / "wrong.jsonl", [line]))
    assert (sample.ground_truth, sample.extra) == (TESTS, {})
    assert with_large_values({name: line[name] for name in ("ground_truth", "large")}, tmp_path) == {
        "ground_truth": TESTS
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file": "000002-large.zst"}, r"in .*000002-large.zst, which cannot be read.*Copy or link"),
        ({"file": "../000001-large.zst"}, "large.file: String should match"),
        ({"start": 1}, "does not have the row's large values"),
        ({"bytes": 2**40}, "large.bytes: Input should be less"),
    ],
)
def test_a_line_whose_values_are_not_there_is_refused_with_its_place(tmp_path, line, change, message):
    path = write_jsonl(tmp_path / "some.jsonl", [line, line | {"large": line["large"] | change}])
    with pytest.raises(InputError, match=f"some.jsonl, line 2: .*{message}"):
        list(read_samples(path))


def test_a_row_that_comes_without_its_file_is_never_scored_against_a_placeholder(line):
    with pytest.raises(InputError, match="row 1: the row's large values are in a file of its run"):
        parse_labelled_sample(0, "row 1", line)
