"""The package as a user meets it: its imports, `init`, and a wheel outside the checkout."""

import subprocess
import sys

import pytest

from tests.support.files import eval_lines, read_jsonl, write_code
from tests.support.parts import ROOT, downloaded, public_data
from tests.support.processes import Commands


def python(code, *arguments, cwd):
    return subprocess.run([sys.executable, code, *arguments], cwd=cwd, capture_output=True, text=True)


def test_nothing_but_a_model_imports_torch(tmp_path):
    modules = "rewardstream.cli, rewardstream.roles, rewardstream.score, rewardstream.launcher.run, trainer.start"
    code = f"import sys, {modules}; from rewardstream import Sample; print('torch' in sys.modules)"
    assert python("-c", code, cwd=tmp_path).stdout == "False\n"


def test_a_users_package_that_hides_ours_is_named(tmp_path):
    write_code(tmp_path / "infra/__init__.py", "")
    assert (
        "hides rewardstream's own package 'infra'"
        in python("-c", "from rewardstream import Sample", cwd=tmp_path).stderr
    )
    assert python("-m", "rewardstream", "--version", cwd=tmp_path).stdout.startswith("rewardstream 0")


def test_init_holds_prompts_out_and_overwrites_no_edit(commands, tmp_path):
    commands.run("init", "q")
    train, held_out = ({str(row["prompt"]) for row in read_jsonl(tmp_path / f"q/{n}.jsonl")} for n in ("train", "eval"))
    assert len(held_out) >= 200 and not held_out & train
    (tmp_path / "q/rewards.py").write_text("mine")
    assert "would be overwritten" in commands.run("init", "q", status=2).stderr
    assert (tmp_path / "q/rewards.py").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_quickstart_learns_from_an_installed_wheel(tmp_path, real_model, installed_program):
    with Commands(tmp_path, installed_program) as installed:
        installed.run("init", "q")
        done = installed.run("run", "q/config.yaml", "output=out")
        assert installed.living() == []
    before, after = (line["eval/correct"] for line in eval_lines(tmp_path))
    print(f"eval/correct: {before} -> {after}")
    assert before < 0.5 and after > 0.75
    assert "before:" in done.stdout and "after:" in done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gsm8k_example_runs_on_the_published_file(commands, tmp_path, real_model):
    overrides = [f"data.train={public_data('gsm8k_train.jsonl')}", "output=out", "trainer.steps=1"]
    commands.run("run", ROOT / "examples/gsm8k/config.yaml", *overrides)
    [line] = read_jsonl(tmp_path / "out/metrics.jsonl")
    assert (line["samples/trained"], line["samples/failed"]) == (32, 0)
    assert line["response/tokens"] > 20


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_reward_model_example_runs(commands, tmp_path):
    downloaded("distilbert/distilgpt2")
    commands.run("run", ROOT / "examples/reward_model/config.yaml", "output=out", "trainer.steps=1", "data.eval=null")
    [line] = read_jsonl(tmp_path / "out/metrics.jsonl")
    assert (line["samples/trained"], line["groups/with_signal"]) == (32, 4)
    assert line["reward/mean"] == pytest.approx(line["reward/positive"] + 4 * line["reward/varied"])
