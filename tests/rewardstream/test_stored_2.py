"""What version 2 of the stored formats holds can still be read. `tests/stored/write.py` has written the files.

The stored run has weighted sources, large values, branches, rewards by turn and by token, a crashed agent, failed
rollouts and a shadow pool. It has a checkpoint of step 2, and died during step 3, while its first prompt was still out.
"""

import json
import shutil

import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from infra.archive_values import with_large_values
from infra.messages.codec import decode
from infra.messages.large_values import LargeValues
from infra.messages.tokens import Tokens
from infra.messages.types import Prompt
from infra.messages.values import unpack
from infra.output import OutputFolder
from infra.settings.load import load_config
from infra.weights.probe import Probe
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.downloader import Downloader
from infra.weights.tensors import FILE_NAME
from producers.data.samples import read_samples
from tests.stored.messages import MESSAGES, TREE, WHOLE_ROW
from tests.support.files import parse_jsonl, read_jsonl, step_lines
from tests.support.parts import ROOT
from tests.support.run import run_roles
from trainer.reporting.resolved_config import dotted_settings, read_resolved_config
from trainer.reporting.stop_notice import read_stop_notice
from trainer.reporting.token_archive import read_tokens

STORED = ROOT / "tests/stored/2"
OUTPUT = OutputFolder(STORED / "out")
TRUTHS = {
    row["row"]: row.get("answer", row.get("ground_truth"))
    for name in ("sums", "games", "eval")
    for row in read_jsonl(STORED / f"{name}.jsonl")
}


def stored_json(name):
    return json.loads((STORED / name).read_text())


@pytest.fixture
def project(tmp_path):
    """A copy of the stored project, which a test may write to."""
    shutil.copytree(STORED.with_name("1") / "model", tmp_path / "1/model")
    return shutil.copytree(STORED, tmp_path / "2")


@pytest.mark.parametrize(
    ("pattern", "field", "versions"),
    [
        ("*/run.json", "format", {1}),
        ("*/config.resolved.json", "format", {1}),
        ("stopped/stopped.json", "format", {1}),
        ("status.json", "format", {1}),
        ("out/checkpoints/*/checkpoint.json", "format", {2}),
        ("out/archive/*.jsonl", "archive_format", {1, 2}),
        ("out/evaluations/*.jsonl", "archive_format", {1, 2}),
        ("*/failures/*.jsonl", "format", {1, 2}),
        ("store/*/*.json", "format", {1}),
        ("probe.json", "format", {2}),
    ],
)
def test_the_stored_files_cover_each_version_of_their_format(pattern, field, versions):
    paths = list(STORED.glob(pattern))
    records = [
        each for path in paths for each in (read_jsonl(path) if path.suffix == ".jsonl" else [stored_json(path)])
    ]
    assert {record[field] for record in records} == versions


def test_stored_stream_entries_decode():
    entries = unpack((STORED / "entries.msgpack").read_bytes())
    for name, message in MESSAGES.items():
        assert (entries[name][b"v"], decode(type(message), entries[name])) == (b"2", message), name
    tokens = Tokens.unpack(entries["tree"][b"tokens"])
    assert tokens.ids[tokens.path_to(4)].tolist() == [7, 9, 4] and tokens.log_probs.tolist() == TREE.log_probs.tolist()
    prompt, values = decode(Prompt, entries["prompt"]), LargeValues(entries["large values"])
    assert prompt.meta.large == values.digest and prompt.row != WHOLE_ROW
    assert values.restore(prompt.row.fields()) == WHOLE_ROW.fields()


@pytest.mark.parametrize("pattern", ["archive/*.jsonl", "evaluations/*.jsonl", "offline/eval*.jsonl", "base*/*.jsonl"])
def test_stored_samples_are_read_with_their_large_values_and_branches(pattern):
    paths = sorted(OUTPUT.root.glob(pattern))
    lines = [line for path in paths for line in read_jsonl(path)]
    samples = [sample for path in paths for _, sample in read_samples(path)]
    assert [sample.ground_truth for sample in samples] == [TRUTHS[line["extra"]["row"]] for line in lines]
    assert any(len(sample.ground_truth or "") == 5000 for sample in samples)
    for line, sample in zip(lines, samples, strict=True):
        for name in ("response", "final", "messages", "turn_rewards", "reply_lengths", "evidence", "data_source"):
            assert getattr(sample, name) == line[name], name
        assert sample.branches == line.get("branches", [line["messages"]])


def test_stored_failures_keep_their_rows_and_what_stopped_the_run():
    paths = sorted(STORED.glob("*/failures/*.jsonl"))
    lines = [with_large_values(line, path.parent) for path in paths for line in read_jsonl(path)]
    assert len(lines) == 6 and all(line["ground_truth"] == TRUTHS[line["extra"]["row"]] for line in lines)
    notice = read_stop_notice(OutputFolder(STORED / "stopped"))
    assert notice["batch"] == "eval-0" and "letters: returned nan" in notice["reason"]


def test_stored_tokens_spell_their_samples():
    tokenizer, lines = Tokenizer.from_file(str(OUTPUT.tokenizer)), read_jsonl(OUTPUT.archive / "000003.jsonl")
    assert len(lines) == 8
    for line in lines:
        tokens = read_tokens(OUTPUT.tokens / "000003.zip", line["id"])
        assert len(tokens.log_probs) == line["token_count"] and (tokens.log_probs < 0).all()
        assert tokens.values.tolist() == ([] if "fixed_reward" in line else [-0.125] * line["token_count"])
        last_reply = tokenizer.decode(tokens.ids[-line["reply_lengths"][-1] :].tolist())
        assert last_reply == line["response"]


def test_stored_settings_are_read():
    settings = dotted_settings(read_resolved_config(OUTPUT))
    assert (settings["trainer.lookahead"], settings["agents.game.kwargs.on_error"]) == (1, -1)
    assert settings["redis.url"] == "***" and settings["versions.python"].startswith("3.")


def test_stored_deltas_lead_from_the_full_set_to_the_checkpoints_weights(tmp_path):
    [delta] = STORED.glob("store/*/000002-*.delta.json")
    downloader = Downloader(Bucket(f"file://{STORED}/store"), tmp_path)
    downloader.download(publication_id := stored_json(delta)["id"])
    with downloader.reading(publication_id) as folder:
        published = load_file(folder / FILE_NAME)
    downloader.close()
    saved = load_file(OUTPUT.checkpoints / "000002/model-0.safetensors")
    assert {name: each.tobytes() for name, each in published.items()} == {n: t.tobytes() for n, t in saved.items()}


def test_a_stored_probe_tells_its_weights_from_earlier_ones():
    probe = Probe.load(STORED)
    assert probe.problem([-0.02]) is None and "earlier weights" in probe.problem([-0.01])


@pytest.mark.slow
def test_score_and_rescore_write_the_stored_lines_again(project, commands):
    commands.folder = project
    scored = commands.run("score", "out/archive/000001.jsonl", "--reward", "rewards.py:truth").stdout
    assert parse_jsonl(scored) == read_jsonl(STORED / "scores.jsonl")
    [path] = project.glob("out/offline/rescore-*.jsonl")
    path.unlink()
    commands.run("rescore", "config.yaml", "--reward", "truth")
    assert read_jsonl(path) == read_jsonl(OUTPUT.offline / path.name)


@pytest.mark.slow
async def test_a_stored_run_resumes_with_its_straggler(project, redis_server, run_name):
    """Repeating step 3 from the journal must give the stored metrics, and step 4 must take the first prompt."""
    overrides = [f"run={run_name}", f"redis.url={redis_server.url}", f"trainer.weights_url={project}/store"]
    await run_roles(load_config(project / "config.yaml", overrides))

    def groups_of(step):
        return {line["group"] for path in project.glob(f"out/[af]*/00000{step}.jsonl") for line in read_jsonl(path)}

    assert len(set().union(*map(groups_of, range(1, 6)))) == 10 and "train-0" in groups_of(4)
    stored, repeated, new = stored_json("step-3.json"), *step_lines(project)[2:4]
    expected = {key: value for key, value in stored.items() if not key.startswith(("time/", "shadow/"))}
    assert expected["grad_norm"] > 0
    assert {key: repeated[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert {key for key in stored if not key.startswith("source/games/reward/")} <= set(new)
