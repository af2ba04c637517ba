"""What the trainer stores for the dashboard: the resolved config, and the tokens of each sample."""

import json
from dataclasses import replace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from infra.messages.tokens import Tokens
from infra.settings.load import load_config
from rewardstream.dashboard.index.engine import QueryEngine
from rewardstream.dashboard.index.indexer import Indexer
from rewardstream.dashboard.views.tokens import show_tokens
from tests.support.files import write_project
from tests.support.run_folders import RunWriter, scored
from trainer.reporting.resolved_config import dotted_settings, write_resolved_config
from trainer.reporting.token_archive import write_tokens


def test_the_resolved_config_has_the_defaults_and_no_secret(tmp_path):
    sections = {
        "redis": {"url": "redis://:hunter2@localhost:6379"},
        "rollout": {"backend": "vllm", "args": "--api-key hunter2 --seed 3"},
        "agents": {"mine": {"use": "command", "kwargs": {"run": ["agent", "--token=hunter2"]}}},
        "trainer": {"steps": 3, "weights_url": "s3://me:hunter2@bucket/run"},
    }
    write_resolved_config(load_config(write_project(tmp_path, "model", **sections)), step=0)
    text = (tmp_path / "out/config.resolved.json").read_text()
    assert "hunter2" not in text and "localhost" not in text
    resolved = json.loads(text)
    assert (resolved["trainer"]["loss"], resolved["rollout"]["args"][-2:]) == ("clipped", ["--seed", "3"])
    assert dotted_settings(resolved)["data.train.0.file"] == str(tmp_path / "train.jsonl")


def test_a_character_of_several_tokens_is_shown_once_at_its_last_token(tmp_path):
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    ids = tokenizer.encode("a é🙂").ids
    run, sample = RunWriter(tmp_path / "out"), scored("train-0", 0, 1.0)
    tokens = Tokens.single_turn([1], ids, [-0.5] * 7 + [-1e9]).pack()
    groups = [[sample._replace(trajectory=replace(sample.trajectory, tokens=tokens))]]
    run.step(1, groups)
    write_tokens(run.output.tokens / "000001.zip", groups)
    tokenizer.save(str(run.output.tokenizer))
    (index := Indexer(run.output, tmp_path, QueryEngine(tmp_path, tmp_path))).update()
    shown = show_tokens(index.snapshot, "train-1", "train-0.0")
    assert shown["texts"] == ["a", " ", "", "é", "", "", "", "🙂"]
    assert shown["log_probs"] == [-0.5] * 7 + [-65504]
