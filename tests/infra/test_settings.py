import pytest

from infra.errors import InputError
from infra.settings import schema
from infra.settings.load import load_config
from tests.support.parts import ROOT

CONTRACT = """\
run: quickstart
output: runs/quickstart
redis: {url: null, lease: 30}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl}
rollout: {backend: transformers, workers: 1, group_size: 8, max_new_tokens: 6}
rewards:
  correct: {use: "rewards.py:correct", weight: 1.0, timeout: 30}
  format: {use: "rewards.py:well_formed", weight: 0.5}
scoring: {workers: 1, mode: auto, manager: weighted}
trainer: {steps: 35, groups_per_step: 8, learning_rate: 1e-5, max_staleness: 1, checkpoint_every: 10}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=CONTRACT):
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_arguments_beat_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("REWARDSTREAM_TRAINER__STEPS", "7")
    monkeypatch.setenv("REWARDSTREAM_TRAINER__GROUPS_PER_STEP", "2")
    trainer = load("trainer.steps=5").trainer
    assert (trainer.steps, trainer.groups_per_step, trainer.learning_rate) == (5, 2, 1e-5)


def test_paths_are_relative_to_where_they_were_written(load, tmp_path, monkeypatch):
    (shell := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(shell)
    config = load("data.eval=[a.csv, b.csv]", "rewards.format.weight=2")
    assert config.output == tmp_path / "runs/quickstart"
    assert config.data.train[0].file == tmp_path / "train.jsonl"
    assert [source.file for source in config.data.eval] == [shell / "a.csv", shell / "b.csv"]
    assert (config.rewards["format"].use, config.rewards["format"].weight) == (f"{tmp_path}/rewards.py:well_formed", 2)
    assert config.model.name == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_file_from_windows_reads_the_same(load):
    assert load(text="\ufeff" + CONTRACT.replace("\n", "\r\n")).settings.model_dump() == load().settings.model_dump()


def test_an_argument_keeps_its_text_or_gets_its_type(load):
    config = load(
        "rollout.system_prompt=Note: be brief # always",
        'rollout.stop=["\\n"]',
        "rewards.format.kwargs.limit=1e-3",
        "rollout.chat_template_kwargs.think=false",
        "data.eval=null",
        "run=007",
    )
    assert (config.rollout.system_prompt, config.rollout.stop) == ("Note: be brief # always", ["\n"])
    assert config.rewards["format"].kwargs == {"limit": 0.001}
    assert config.rollout.chat_template_kwargs == {"think": False}
    assert (config.data.eval, config.run) == ([], "007")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{steps", "{stpes", "line 11: unknown key trainer.stpes. Did you mean trainer.steps?"),
        ("scoring:", "Scoring:", "line 10: unknown key Scoring. Did you mean scoring?"),
        (
            "weight: 0.5",
            "wieght: 0.5",
            "line 9: unknown key rewards.format.wieght. Did you mean rewards.format.weight?",
        ),
        ("  format:", "  correct:", 'line 9: repeated key "correct"'),
        ("steps: 35", "steps: true", "line 11: trainer.steps: expected a number, not true or false"),
        ("steps: 35, ", "", "line 11: the key trainer.steps is missing"),
        ("group_size: 8", "group_size: 1", "line 6: rollout.group_size: expected greater than or equal to 2"),
        ("1e-5", ".nan", "line 11: trainer.learning_rate: expected a finite number"),
        ("  format:", "\tformat:", "line 9"),
        ("run: quickstart", "run: a}b", "line 1: run: a run's name"),
        ("  format:", "  mean:", "a reward cannot be named 'mean'"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(load, old, new, message):
    with pytest.raises(InputError, match=r"config\.yaml") as raised:
        load(text=CONTRACT.replace(old, new))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.step=1"], "argument trainer.step: unknown key trainer.step"),
        (["trainer.steps=1", "trainer.steps=2"], "argument trainer.steps: repeated key"),
        (["trainer.steps"], "expected KEY=VALUE"),
        (["trainer.steps=many"], "argument trainer.steps: trainer.steps: expected a valid integer"),
    ],
)
def test_a_mistake_in_an_argument_is_named(load, overrides, message):
    with pytest.raises(InputError, match=message):
        load(*overrides)


@pytest.mark.parametrize("variable", ["REWARDSTREAM_TRAINR__STEPS", "REWARDSTREAM_TRAINER__STEP"])
def test_a_misspelt_variable_is_named(load, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(InputError, match=f"variable {variable}: unknown key"):
        load()


def test_a_command_needs_only_its_own_sections(load):
    config = load(text="rewards: {math: math}")
    assert config.rewards["math"].use == "math"
    with pytest.raises(InputError, match="needs the section `trainer`"):
        config.require("trainer")


def test_a_password_is_never_shown(load):
    assert "hunter2" not in repr(load("redis.url=redis://:hunter2@localhost").settings)
    with pytest.raises(InputError) as raised:
        load(text="redis:\n  url: redis://:hunter2@localhost\n  url: redis://:hunter2@localhost")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "path",
    [
        *ROOT.glob("examples/*/config.yaml"),
        *ROOT.glob("recipes/*/config.yaml"),
        ROOT / "rewardstream/quickstart/config.yaml",
    ],
)
def test_every_shipped_config_is_complete(path):
    config = load_config(path)
    assert config.model.name and config.data.train and config.rewards and config.trainer.steps


def test_every_key_of_the_rollout_the_agents_and_the_trainer_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    sections = {
        "rollout": schema.RolloutSettings,
        "agents.NAME": schema.AgentSettings,
        "trainer": schema.TrainerSettings,
    }
    keys = [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    assert [key for key in keys if f"`{key}" not in page] == []


def test_devices_and_an_empty_file_of_agents_get_plain_messages(tmp_path):
    (path := tmp_path / "config.yaml").write_text("rollout: {devices: [CPU, '1']}")
    assert load_config(path).rollout.devices == ["cpu", 1]
    with pytest.raises(InputError, match=r"rollout\.devices: expected numbers of GPUs"):
        load_config(path, ["rollout.devices=cuda:0"])
    (tmp_path / "agent.yaml").touch()
    with pytest.raises(InputError, match="has no agents"):
        load_config(path, [f"agents={tmp_path}/agent.yaml"])
