"""Reading the rows of a data set, in each format."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infra.errors import InputError
from infra.messages.types import Row
from infra.settings.schema import DataSettings
from producers.data.dataset import rows_of
from tests.support.files import write_jsonl

RECORDS = [
    {"prompt": 'Say "größer", twice;\nplease', "ground_truth": "007", "topic": "words"},
    {"prompt": "2+2?", "ground_truth": "4", "topic": "sums"},
]
ROWS = [Row(prompt=r["prompt"], ground_truth=r["ground_truth"], extra={"topic": r["topic"]}) for r in RECORDS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = 'prompt,ground_truth,topic\n"Say ""größer"", twice;\nplease",007,words\n2+2?,4,sums\n'
SEMICOLONS = 'Prompt;Ground Truth;topic\r\n"Say ""größer"", twice;\nplease";007;words\r\n;;\r\n2+2?;4;sums\r\n'


def read(source, needs_ground_truth=False, **columns):
    data = DataSettings(train=source, columns=columns)
    return [
        row for source in data.train for _, row in rows_of(source, data.columns, needs_ground_truth=needs_ground_truth)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.jsonl", JSONL),
        ("windows.JSONL", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("lines.json", JSONL),
        ("clean.csv", CSV),
        ("titled.csv", "\ufeffMy prompts, exported\n\n" + CSV),
        ("semicolons.csv", "sep=;\r\n" + SEMICOLONS),
        ("tabs.tsv", 'prompt\tground_truth\ttopic\n"Say ""größer"", twice;\nplease"\t007\twords\n2+2?\t4\tsums'),
    ],
)
def test_every_format_gives_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == ROWS


def test_a_csv_cell_may_hold_chat_messages(tmp_path):
    (tmp_path / "d.csv").write_text('prompt\n"[{""role"": ""user"", ""content"": ""a""}]"\n[1]\n')
    assert [row.prompt for row in read(tmp_path / "d.csv")] == [[{"role": "user", "content": "a"}], "[1]"]


def test_several_files_follow_each_other(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS[1:]), tmp_path / "b.parquet")
    assert read([write_jsonl(tmp_path / "a.jsonl", RECORDS[:1]), tmp_path / "b.parquet"]) == ROWS


def test_a_hub_data_set_is_read_through_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    write_jsonl(repository / "train.jsonl", RECORDS[:1])
    write_jsonl(repository / "test.jsonl", RECORDS[1:])
    assert read({"hub": str(repository), "split": "test"}) == ROWS[1:]
    with pytest.raises(InputError, match=r"cannot load the data set .*validation"):
        read({"hub": str(repository), "split": "validation"})


def test_verl_parquet_needs_no_mapping(tmp_path):
    prompt = [{"role": "user", "content": "2+2?"}]
    rest = {"reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"index": 0}}
    pq.write_table(pa.Table.from_pylist([{"prompt": prompt, "data_source": "sums", **rest}]), tmp_path / "v.parquet")
    assert read(tmp_path / "v.parquet", True) == [Row(prompt=prompt, ground_truth="4", data_source="sums", extra=rest)]


def test_mapped_columns_keep_their_types_and_nothing_is_added(tmp_path):
    records = [{"q": "a", "key": {"a": 7}, "k": 1}, {"q": "b", "key": {"a": "007"}}, {"q": "c", "key": {"a": ["a", 0]}}]
    rows = read(write_jsonl(tmp_path / "d.jsonl", records), prompt="q", ground_truth="key.a")
    assert [row.ground_truth for row in rows] == [7, "007", ["a", 0]]
    assert [list(row.extra) for row in rows] == [["key", "k"], ["key"], ["key"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", JSONL + '\n{"prompt": "a",}', "line 4, column 16: not valid JSON"),
        ("d.jsonl", JSONL + "[1]", "line 3: expected an object"),
        ("d.jsonl", '{"question": "a"}', "line 1: no column 'prompt'. The row has 'question'. Name the right one"),
        ("d.jsonl", JSONL + '{"prompt": null}', "line 3: the column 'prompt' is empty"),
        ("d.jsonl", JSONL + '{"prompt": "a"}', "line 3: no column 'ground_truth'"),
        ("d.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' is repeated"),
        ("d.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "both 'Prompt' and 'PROMPT'"),
        ("d.jsonl", '{"prompt": [{"role": "user"}]}', "line 1: message 1 of 'prompt' must look like"),
        ("d.jsonl", '{"prompt": ' + "[" * 70 + "]" * 70 + "}", "line 1 is nested deeper than the limit of 64"),
        ("d.jsonl", "[" * 100_000, "line 1 is nested deeper than the limit of 64"),
        ("d.jsonl", '{"prompt": "' + "x" * 2**24 + '"}', "line 1 is larger than the limit of 16 MiB"),
        ("d.jsonl", JSONL.encode("utf-16"), "is not UTF-8 text"),
        ("d.jsonl", "\n", "has no rows"),
        ("d.json", '[\n{"prompt": "a"\n', "line 3, column 1: not valid JSON"),
        ("d.json", '[{"prompt": "a", "ground_truth": 1}', "line 1, column 36: not valid JSON: Expecting ',' or ']'"),
        ("d.json", '[{"prompt": "a", "ground_truth": 1},]', "line 1, column 37: not valid JSON"),
        ("d.json", "[ ]", "has no rows"),
        ("d.jsonl", '{"id": 007}', "line 1, column 9: not valid JSON: a number cannot start with 0"),
        ("d.jsonl", '{"prompt": "a", "ground_truth": NaN}', "line 1: the column 'ground_truth' is empty"),
        ("d.csv", CSV + "Total,11,\n", "line 5 looks like a spreadsheet's row of totals"),
        ("d.csv", CSV + "a, b,c,d\n", "line 5: 4 values under 3 columns"),
        ("d.csv", CSV + '"never closed,1,2\n', "line 5: not valid CSV"),
        ("d.csv", "prompt;x\n[{'role': 'user'}];1\n", "looks like chat messages, but is not JSON"),
        ("d.jsonl", "[\n{}]", "must end in .json"),
        ("d.csv", "question,answer\n", "no header with a column 'prompt'"),
        ("d.csv", "prompt,a,a\n1,2,3\n", "the column 'a' is repeated"),
        ("d.parquet", JSONL, "cannot be read as Parquet"),
        ("d.txt", JSONL, "cannot tell the format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=name) as raised:
        read(tmp_path / name, needs_ground_truth=True)
    assert message in str(raised.value)


def nested(levels):
    return "[" * levels + "]" * levels


CHAT_CELL = 'prompt\n"[{{""role"": ""user"", ""content"": {}}}]"\n'
LARGE, DEEP = "is larger than the limit of 16 MiB", "is nested deeper than the limit of 64"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", lambda: '[{"prompt": "a"}, {"prompt": "' + "x" * 2**24 + '"}]', f"row 2 {LARGE}"),
        ("d.json", lambda: '[{"prompt": "' + "x" * 2**25 + '"}]', f"row 1 {LARGE}"),
        ("d.json", lambda: f'[{{"prompt": {nested(70)}}}]', f"row 1 {DEEP}"),
        ("d.json", lambda: "[" * 100_000, f"row 1 {DEEP}"),
        ("d.csv", lambda: "prompt\n" + "x" * 2**24 + "\n", f"line 2 {LARGE}"),
        ("d.csv", lambda: 'prompt\na\n"' + ("x" * 2**20 + "\n") * 17, f"line 3 {LARGE}"),
        ("d.csv", lambda: CHAT_CELL.format(nested(70)), f"line 2 {DEEP}"),
        ("d.csv", lambda: CHAT_CELL.format(nested(10_000)), f"line 2 {DEEP}"),
        ("d.parquet", lambda: {"prompt": ["a", "x" * 2**24]}, f"row 2 {LARGE}"),
        ("d.parquet", lambda: {"prompt": ["a"], "k": [json.loads('{"k":' * 70 + "1" + "}" * 70)]}, f"row 1 {DEEP}"),
    ],
)
def test_a_row_past_the_limits_is_refused_in_every_format(tmp_path, name, content, message):
    if name.endswith(".parquet"):
        pq.write_table(pa.table(content()), tmp_path / name, store_schema=False)
    else:
        (tmp_path / name).write_text(content())
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_repeated_column_in_parquet_is_refused(tmp_path):
    pq.write_table(pa.table([["a"], ["b"]], names=["prompt", "prompt"]), tmp_path / "d.parquet")
    with pytest.raises(InputError, match="the column 'prompt' is repeated"):
        read(tmp_path / "d.parquet")
