"""The index of a large source: it is used again only while it holds, and changes neither the prompts nor the errors."""

import hashlib
import json
import math
import os
import shutil
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from infra.errors import InputError
from infra.messages.values import pack
from infra.models.chat import PromptEncoder
from infra.models.template import ChatTemplate
from infra.settings.load import load_config
from producers.index import building, cache, row_index, versions
from producers.lengths import limit, measuring
from producers.lengths.token_bound import token_bound
from producers.producer import Producer
from tests.support.files import write_jsonl, write_project
from tests.support.models import make_tokenizer

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
ROWS = [{"prompt": "a" * (1 + n % 9), "ground_truth": str(n)} for n in range(40)]

IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
OVERLONG = measuring.PromptMeter.overlong


class Project:
    """A project whose data counts as large. It records which work each start of its producer does."""

    def __init__(self, folder, model):
        self.model = shutil.copytree(model, folder / "model")
        self.path = write_project(folder, self.model, data={"train": "train.jsonl", "max_prompt_tokens": 10})
        self.data = write_jsonl(folder / "train.jsonl", ROWS)

    def start(self, *overrides, processes=1):
        self.progress = []
        self.config = load_config(self.path, overrides)
        return Producer(self.config, on_progress=lambda *news: self.progress.append(news), processes=processes)

    @property
    def work(self):
        return {work.split()[0] for work, _ in self.progress}

    def fitting(self):
        """Return the prompts that fit, found by tokenizing each."""
        encoder = PromptEncoder(str(self.model), self.config.rollout)
        prompts = [json.loads(line)["prompt"] for line in self.data.read_text().splitlines()]
        return [each for each in prompts if len(encoder.encode([each])[0]) <= self.config.data.max_prompt_tokens]


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(versions, "SMALL_BYTES", 0)
    monkeypatch.setattr(row_index, "_ROWS_PER_WRITE", 8)
    monkeypatch.setattr(measuring, "_ROWS_PER_PART", 8)
    return Project(tmp_path, tiny_model)


def prompts_of(producer):
    return [row.prompt for row in producer.train]


def test_a_resume_reads_and_measures_nothing_and_has_the_digest_of_the_first_release(project, monkeypatch, caplog):
    first = project.start()
    assert project.work == {"reading", "measuring"} and 0 < len(first.train) < len(ROWS)
    assert prompts_of(first) == project.fitting()
    assert first.digest == hashlib.sha256(b"".join(map(pack, project.fitting()))).hexdigest()[:16]
    for module, name in ((building, "rows_of"), (limit, "measure"), (row_index.RowIndex, "packed_prompts")):
        monkeypatch.delattr(module, name)
    again = project.start()
    assert (again.train[:], again.digest) == (first.train[:], first.digest)
    assert caplog.messages[0] == caplog.messages[1] and "train.jsonl, line" in caplog.messages[0]


def change_data_and_keep_its_size_and_time(project):
    before = project.data.stat()
    project.data.write_text(project.data.read_text().replace("a", "b", 1))
    os.utime(project.data, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_template(project):
    template = project.model / "chat_template.jinja"
    template.write_text("aa" + template.read_text())


def change_tokenizer(project):
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.model)
    tokenizer.add_tokens(["aaaa"])
    tokenizer.save_pretrained(project.model)


def use_a_template_argument(project):
    template = project.model / "chat_template.jinja"
    template.write_text("{{ opening }}" + template.read_text())
    project.start()
    return ["rollout.chat_template_kwargs.opening=aa"]


@pytest.mark.parametrize(
    "change",
    [
        change_data_and_keep_its_size_and_time,
        change_template,
        change_tokenizer,
        use_a_template_argument,
        lambda project: ["rollout.system_prompt=b"],
        lambda project: ["data.max_prompt_tokens=11"],
    ],
)
def test_after_a_change_the_prompts_are_those_that_fit_now(project, change):
    before = project.start()
    after = project.start(*change(project) or ())
    assert prompts_of(after) == project.fitting() != prompts_of(before)
    assert after.digest != before.digest


def test_other_columns_and_stricter_checks_do_not_use_the_old_results(project):
    project.start()
    assert project.start("data.columns.prompt=ground_truth").train[3].prompt == "3"
    with pytest.raises(InputError, match=r"line \d: the prompt has 11 tokens"):
        project.start("data.overlong=error")
    write_jsonl(project.data, [*ROWS, {"prompt": "a", "agent_name": "nobody"}])
    for _ in range(2):
        with pytest.raises(InputError, match="line 41: agent_name is 'nobody'"):
            project.start()
    with pytest.raises(InputError, match="line 41: no column 'ground_truth'"):
        Producer(project.config, needs_ground_truth=True)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(IMAGE, "only text can be trained on"), ("\ud83d", "cannot be given"), (True, "must be text")],
)
def test_a_bad_row_far_into_the_file_is_reported_with_its_line_at_every_start(project, prompt, message):
    write_jsonl(project.data, [*ROWS[:30], {"prompt": prompt}, *ROWS, {"prompt": IMAGE}])
    for _ in range(2):
        with pytest.raises(InputError, match=f"train.jsonl, line 31: .*{message}"):
            project.start("data.max_prompt_tokens=1000")
    assert not list(cache.cache_folder().glob("*.draft"))


@pytest.mark.slow
def test_helper_processes_leave_out_the_same_prompts_and_report_the_first_bad_one(project, monkeypatch):
    monkeypatch.setattr(measuring, "SECONDS_PER_HELPER", 1e-9)
    monkeypatch.setattr(measuring.PromptMeter, "overlong", mock.create_autospec(OVERLONG, side_effect=OVERLONG))
    assert (
        prompts_of(project.start("rollout.system_prompt=b", "data.max_prompt_tokens=14", processes=2))
        == project.fitting()
    )
    assert measuring.PromptMeter.overlong.call_count == 1, "the helpers have measured all but the first part"
    write_jsonl(project.data, [*ROWS[:30], {"prompt": IMAGE}, *ROWS, {"prompt": IMAGE}])
    with pytest.raises(InputError, match=r"train.jsonl, line 31: .*only text"):
        project.start(processes=2)


@pytest.mark.slow
def test_a_data_set_of_the_hub_is_read_again_only_when_it_has_changed(project, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    (folder := tmp_path / "hub").mkdir()
    for rows, work in ((ROWS, {"reading", "measuring"}), (None, set()), (ROWS[1:], {"reading", "measuring"})):
        project.data = write_jsonl(folder / "train.jsonl", rows) if rows else project.data
        assert prompts_of(project.start(f"data.train={{hub: {folder}}}")) == project.fitting()
        assert project.work == work


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_every_format_reports_how_far_it_has_been_read(project, suffix):
    path, rows = project.data.with_suffix(f".{suffix}"), [row | {"note": "b" * 1000} for row in ROWS]
    texts = {"json": json.dumps(rows), "csv": "\n".join(map(",".join, [rows[0], *map(dict.values, rows)]))}
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(texts.get(suffix) or "".join(json.dumps(row) + "\n" for row in rows))
    assert project.start(f"data.train={path}").train[1].ground_truth == "1"
    shares = [share for work, share in project.progress if work.startswith("reading")]
    assert shares == sorted(shares) and 0 < shares[0] < shares[-1] == 1
    assert suffix == "json" or shares[0] < 0.7, "only a JSON file is read far ahead"


def test_a_damaged_index_is_written_again_and_unused_files_are_deleted(project):
    expected = project.start().train[:]
    for path in cache.cache_folder().iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    live = project.start()
    assert live.train[:] == expected and project.work == {"reading", "measuring"}

    old, killed = cache.cache_folder() / "old.index", cache.cache_folder() / "killed.draft"
    for path, days in ((old, 31), (killed, 1)):
        path.touch()
        os.utime(path, (time.time() - days * 86400,) * 2)
    for _ in range(2):
        write_jsonl(project.data, ROWS[:5])
        project.start()
    assert not old.exists() and not killed.exists()
    assert len(list(cache.cache_folder().glob("*.index"))) == 2, "the newest, and the one that is still in use"
    assert live.train[:] == expected, "a producer keeps its rows when the file changes under it"


def test_without_a_writable_cache_the_data_is_read_at_every_start(project, monkeypatch, caplog):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(project.data))
    assert prompts_of(project.start()) == project.fitting()
    assert "is not writable, so the data is read at every start" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [path for path in sorted(TRL_TEMPLATES.glob("*.jinja")) if "training" not in path.stem],
    ids=lambda path: path.stem,
)
def test_a_real_template_gives_the_same_texts_for_many_prompts_at_once(path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = path.read_text(), "<think>"
    template = ChatTemplate(tokenizer, {"enable_thinking": False})
    roles = [["user"], ["system", "user"], ["user", "assistant", "user"]]
    texts = ["a", " b\n", "<think>c</think>d", "/no_think e", "{{ f }}", "<tool_response>g"]
    chats = [
        [{"role": role, "content": f"{text}{n}"} for n, role in enumerate(each)] for each in roles for text in texts
    ]
    chats = [chat for chat in chats if template.attempt(chat, add_generation_prompt=True)] * 3
    expected = [template.attempt(chat, add_generation_prompt=True) for chat in chats]
    assert not chats or template._in_a_loop(chats, {"add_generation_prompt": True}) == (
        None if template._needs_parts else expected
    )


def test_a_template_that_refuses_or_drops_one_prompt_of_many_is_noticed(project, monkeypatch):
    monkeypatch.setattr(measuring, "_ROWS_PER_PART", 100)
    source = (
        "{% set text = messages[0].content %}{{ raise_exception('no b') if 'b' in text }}{{ text if 'c' not in text }}!"
    )
    (project.model / "chat_template.jinja").write_text(source)
    assert prompts_of(project.start()) == project.fitting()
    for prompt, message in (("ab", "no b"), ("ac", "the chat template drops the text")):
        write_jsonl(project.data, [*ROWS[:30], {"prompt": prompt}, *ROWS])
        with pytest.raises(InputError, match=f"line 31: .*{message}"):
            project.start()


def bpe(normalizer=None, pre_tokenizer=None, **options):
    """Return a tokenizer without merges, which makes as many tokens as such a tokenizer can."""
    tokens = {"<s>", "▁", "a", *pre_tokenizers.ByteLevel.alphabet(), *(f"<0x{byte:02X}>" for byte in range(256))}
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(sorted(tokens))}, [], **options))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.add_tokens(["<s>", "\n"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


_BYTES, _SPACES = pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.Replace(" ", "▁")
BOUNDED = [
    bpe(normalizers.NFC(), pre_tokenizers.Sequence([pre_tokenizers.Digits(), _BYTES])),
    bpe(None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    bpe(_SPACES, byte_fallback=True),
    bpe(normalizers.Sequence([normalizers.Prepend("▁"), _SPACES]), byte_fallback=True),
    bpe(None, pre_tokenizers.Metaspace(), byte_fallback=True),
]


@given(st.lists(st.sampled_from(["a", " ", "\n", "<s>", "1", "é", "\u0958", "\ufdfa", "😀"]), max_size=9).map("".join))
def test_no_text_has_more_tokens_than_its_bound(text):
    for tokenizer in BOUNDED:
        bound = token_bound(tokenizer)(text)
        assert len(tokenizer(text)["input_ids"]) <= bound and (bound < math.inf or "\u0958" in text)


def test_a_tokenizer_that_may_lengthen_or_drop_text_has_no_bound():
    for tokenizer in (
        bpe(normalizers.NFKC(), _BYTES),
        bpe(normalizers.Replace("a", "aaa"), _BYTES),
        bpe(_SPACES, _BYTES),
        bpe(),
    ):
        assert token_bound(tokenizer)("a") == math.inf
