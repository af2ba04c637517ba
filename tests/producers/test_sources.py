"""Sources with weights, names and columns of their own: their settings, their rows, and what `check` says of them."""

import asyncio
import re

import pytest

from infra.errors import InputError
from infra.messages.types import Row
from infra.settings.load import load_config
from producers.producer import Producer
from rewardstream.check.command import check_config
from tests.support.files import write_jsonl, write_project


@pytest.fixture
def configure(tmp_path, tiny_model):
    """A function that writes a config with this `data`, and loads it. a.jsonl has six rows, and b.jsonl has two."""
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"a{n}"} for n in range(6)])
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": f"b{n}"} for n in range(2)])

    def configure(*train, rewards=None, **data):
        rewards = rewards or {"length": "length"}
        return load_config(write_project(tmp_path, tiny_model, data={"train": train, **data}, rewards=rewards))

    return configure


def prompts(config, count):
    producer = Producer(config)
    return " ".join(producer.train[producer.order.row_of(number)].prompt for number in range(count))


def test_weights_decide_the_shares_and_shuffle_false_keeps_each_files_order(configure):
    config = configure({"file": "a.jsonl", "weight": 0.2}, {"file": "b.jsonl", "weight": 0.4}, shuffle=False)
    assert prompts(config, 9) == "b0 a0 b1 b0 a1 b1 b0 a2 b1"


def test_sources_without_weights_are_shuffled_as_one_file(configure, tmp_path):
    (tmp_path / "both.jsonl").write_text((tmp_path / "a.jsonl").read_text() + (tmp_path / "b.jsonl").read_text())
    assert prompts(configure({"file": "a.jsonl", "data_source": "a"}, "b.jsonl"), 16) == prompts(
        configure("both.jsonl"), 16
    )


@pytest.mark.parametrize("weight", [None, 5])
def test_a_source_with_the_weight_zero_is_not_read(configure, weight):
    config = configure({"file": "missing.jsonl", "weight": 0}, {"file": "a.jsonl", "weight": weight})
    assert prompts(config, 12) == prompts(configure("a.jsonl"), 12)


def test_two_sources_may_share_a_name_and_keep_their_weights(configure):
    sources = [{"file": file, "weight": 1, "data_source": "same"} for file in ("a.jsonl", "b.jsonl")]
    assert prompts(configure(*sources, shuffle=False), 6) == "a0 b0 a1 b1 a2 b0"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("b.csv", r"line 2: data.train: .*a.csv has a `weight`, and .*b.csv has none"),
        ("{file: b.csv, weight: -1}", "line 4: data.train.1.weight: expected greater than or equal to 0"),
        ("{file: b.csv, weight: true}", "line 4: data.train.1.weight: expected a number"),
        ("{file: b.csv, weight: 30%}", "line 4: data.train.1.weight: expected a valid number"),
        ("{file: b.csv, wieght: 1}", "line 4: unknown key .* Did you mean data.train.1.weight"),
        ("{file: b.csv, columns: {promt: q}}", "line 4: unknown key .* Did you mean data.train.1.columns.prompt"),
        ("{file: b.csv, data_source: 'b/'}", "line 4: data.train.1.data_source: 'b/' cannot be part of a metric's key"),
        ("{file: b.csv, data_source: b, columns: {data_source: c}}", "line 4: data.train.1: `data_source` names all"),
        ("{file: b.csv, weight: 1}\n  eval: {hub: o/n, weight: 1}", r"line 5: data.eval: o/n \(train\) has a `weight`"),
    ],
)
def test_a_bad_source_is_refused_with_its_line(tmp_path, second, message):
    (path := tmp_path / "config.yaml").write_text(f"data:\n  train:\n  - {{file: a.csv, weight: 1}}\n  - {second}\n")
    with pytest.raises(InputError, match=message):
        load_config(path)


def test_a_name_that_looks_like_a_number_keeps_its_spelling(tmp_path):
    (path := tmp_path / "config.yaml").write_text("data: {train: [{file: a.csv, data_source: 1.10}]}")
    assert load_config(path).data.train[0].data_source == "1.10"


def test_some_source_must_have_a_share(configure):
    with pytest.raises(InputError, match="every source has the weight 0"):
        configure({"file": "a.jsonl", "weight": 0})


def test_a_source_whose_prompts_are_all_too_long_cannot_give_its_share(configure, tmp_path, caplog):
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": "b" * 20}])
    weighted = configure({"file": "a.jsonl", "weight": 1}, {"file": "b.jsonl", "weight": 1}, max_prompt_tokens=10)
    with pytest.raises(InputError, match=r"b.jsonl: every prompt has more than 10 tokens .* cannot give its share"):
        Producer(weighted)
    assert len(Producer(configure("a.jsonl", "b.jsonl", max_prompt_tokens=10)).train) == 6
    assert "so the whole source is left out" in caplog.text


def test_a_sources_columns_override_the_shared_ones_key_by_key(configure, tmp_path):
    write_jsonl(tmp_path / "c.jsonl", [{"q": "c", "answer": 1, "tests": 2}])
    sources = [
        "c.jsonl",
        {"file": "c.jsonl", "columns": {"ground_truth": "tests"}},
        {"file": "b.jsonl", "columns": {"prompt": None, "ground_truth": None}},
    ]
    producer = Producer(configure(*sources, eval=sources, columns={"prompt": "q", "ground_truth": "answer"}))
    expected = [
        Row(prompt="c", ground_truth=1, extra={"tests": 2}),
        Row(prompt="c", ground_truth=2, extra={"answer": 1}),
        Row(prompt="b0"),
    ]
    assert producer.train[:3] == producer.held_out[:3] == expected


def test_a_missing_column_points_to_the_sources_own_key(configure):
    with pytest.raises(InputError, match=r"a.jsonl, line 1: no column 'q'.* one in this source's columns.prompt"):
        Producer(configure({"file": "a.jsonl", "columns": {"prompt": "q"}}))


def test_a_named_source_needs_a_ground_truth_only_if_its_own_reward_does(configure):
    rewards = {"math": {"use": "math", "data_sources": "b"}, "length": "length"}
    sources = [{"file": f"{name}.jsonl", "data_source": name} for name in "ab"]
    with pytest.raises(InputError, match=r"b.jsonl, line 1: no column 'ground_truth'"):
        Producer(configure(*sources, rewards=rewards))


def test_a_sources_name_replaces_the_rows_own_which_stays_in_extra(configure, tmp_path):
    write_jsonl(tmp_path / "c.jsonl", [{"prompt": "c", "Data Source": "own"}])
    assert Producer(configure({"file": "c.jsonl", "data_source": "given"}, "c.jsonl")).train[:] == [
        Row(prompt="c", data_source="given", extra={"original_data_source": "own"}),
        Row(prompt="c", data_source="own"),
    ]


def test_a_hub_source_has_a_weight_a_name_and_columns(configure, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    write_jsonl(repository / "train.jsonl", [{"q": "h"}])
    hub = {"hub": str(repository), "weight": 1, "data_source": "hub", "columns": {"prompt": "q"}}
    config = configure(hub, {"file": "a.jsonl", "weight": 1}, shuffle=False)
    assert prompts(config, 4) == "h a0 h a1"
    assert Producer(config).train[0].data_source == "hub"


def test_names_whose_metrics_would_clash_are_refused_unless_the_rows_have_them(configure, tmp_path, caplog):
    def named(second):
        return configure({"file": "a.jsonl", "data_source": "a"}, eval={"file": "b.jsonl", "data_source": second})

    Producer(named("a/hard"))
    with pytest.raises(InputError, match=r"'a/length' \(.*b.jsonl\) would have the same keys as some of 'a'"):
        Producer(named("a/length"))
    write_jsonl(tmp_path / "c.jsonl", [{"prompt": "c", "data_source": name} for name in ("a", "a/length")])
    Producer(configure("c.jsonl"))
    assert "would have the same keys" in caplog.text


async def test_check_shows_each_sources_share_and_rewards(configure, tmp_path, capsys):
    rewards = {"all": "length"} | {name: {"use": "length", "data_sources": name} for name in ("b", "off")}
    config = configure(
        {"file": "a.jsonl", "weight": 3},
        {"file": "b.jsonl", "weight": 1, "data_source": "b"},
        {"file": "c.jsonl", "weight": 0, "data_source": "off"},
        eval={"file": "a.jsonl", "data_source": "b"},
        rewards=rewards,
    )
    assert await check_config(config, asyncio.Event(), debug=False) == 0
    printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
    assert (
        "train: a.jsonl: 6 rows, 75% of the prompts, 15.00 epochs by step 30\n"
        "  rows without a data_source, which have no curves of their own, are scored by all\n"
        "train: b.jsonl: 2 rows, 25% of the prompts, 15.00 epochs by step 30\n"
        "  'b' is scored by all, b\n"
        "train: c.jsonl: not read, since its weight is 0\n"
        "eval: a.jsonl: 6 rows\n"
        "  'b' is scored by all, b\n"
    ) in printed
    assert re.search(r"^scored: .* \(on b\)$", printed, re.MULTILINE)
