"""Whole runs in which a tiny model learns from a teacher."""

import statistics

import pytest
import torch

from infra.settings.load import load_config
from tests.support.files import eval_lines, step_lines, write_project
from tests.support.models import ALPHABET, SPECIAL, make_model, make_tokenizer
from tests.support.run import InProcessRun
from tests.support.teachers import FakeTeacherServer


@pytest.fixture(scope="module")
def writes_b():
    """A model that nearly always writes the letter b."""
    model, letter = make_model("qwen3", spread=0.02), len(SPECIAL) + ALPHABET.index("b")
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 1
        model.lm_head.weight[letter, 0] = 1.5
    return model


@pytest.fixture(scope="module")
def teacher(writes_b, tmp_path_factory):
    writes_b.save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    make_tokenizer().save_pretrained(folder)
    return {"use": "teacher", "kwargs": {"name": str(folder)}}


@pytest.fixture
def run(tmp_path, tiny_model, redis_server, run_name):
    return InProcessRun(tmp_path, tiny_model, redis_server, run_name)


def share_of(letter, samples):
    return statistics.mean(sample["response"].count(letter) / 4 for sample in samples)


@pytest.mark.parametrize("is_served", [False, True], ids=["in the worker", "on a server"])
@pytest.mark.slow
async def test_a_teacher_alone_teaches_with_groups_of_one(is_served, run, teacher, writes_b):
    async with FakeTeacherServer(writes_b) as server:
        served = {"use": "teacher", "server": {"model": teacher["kwargs"]["name"], "urls": [server.url]}}
        overrides = "rollout.group_size=1", "trainer.groups_per_step=16", "trainer.steps=20"
        run.configure(range(400), *overrides, rewards={"teacher": served if is_served else teacher})
        await run.train()
    assert bool(server.requests) == is_served
    assert share_of("b", run.archive(1)) < 0.2 and share_of("b", run.archive(20)) > 0.7
    first, *_, last = (line["reward/teacher"] for line in step_lines(run.folder))
    assert first < -3 and last > first / 3


@pytest.mark.slow
async def test_a_teacher_that_equals_the_student_gives_zero_at_any_temperature(run, tiny_model):
    rewards = {"teacher": {"use": "teacher", "kwargs": {"name": str(tiny_model)}}}
    data = {"train": "train.jsonl", "eval": "eval.jsonl"}
    run.configure(range(8), "rollout.temperature=0.3", "trainer.steps=1", rewards=rewards, data=data)
    await run.train()
    values = [sample["score"]["rewards"]["teacher"] for sample in run.archive(1)]
    assert [*values, eval_lines(run.folder)[0]["eval/teacher"]] == pytest.approx([0] * 17, abs=1e-4)


@pytest.mark.slow
async def test_one_data_source_learns_from_a_teacher_and_another_from_a_reward(run, teacher):
    rows = [{"prompt": "1?", "data_source": "taught"}, {"prompt": "2.", "data_source": "rewarded"}] * 100
    rewards = {
        "teacher": teacher | {"data_sources": ["taught"], "pool": "teachers", "weight": 0.2},
        "letters": {"use": "rewards.py:letters", "data_sources": ["rewarded"]},
    }
    overrides = "trainer.steps=50", "trainer.groups_per_step=8"
    run.configure(rows, *overrides, "trainer.learning_rate=0.005", rewards=rewards)
    await run.train()
    samples = run.archive(49) + run.archive(50)
    taught, rewarded = ([s for s in samples if s["data_source"] == source] for source in ("taught", "rewarded"))
    assert share_of("b", taught) > 0.6 and share_of("a", rewarded) > 0.6
    assert {sample["score"]["rewards"]["teacher"] for sample in rewarded} == {None}


@pytest.mark.slow
async def test_a_teacher_and_a_reward_score_the_same_sample(run, teacher):
    rewards = {"teacher": teacher, "length": {"use": "regex", "kwargs": {"pattern": ".*"}, "weight": 2}}
    run.configure(range(8), "trainer.steps=1", rewards=rewards)
    await run.train()
    assert {sample["score"]["reward"] for sample in run.archive(1)} == {2}
    [line] = step_lines(run.folder)
    assert line["reward/teacher"] < -3 and line["grad_norm"] > 0  # Equal rewards alone would give no gradient.


def test_a_teachers_folder_is_found_beside_the_config(tmp_path, tiny_model):
    path = write_project(tmp_path, tiny_model, rewards={"t": {"use": "teacher", "kwargs": {"name": "./big"}}})
    assert load_config(path).rewards["t"].kwargs == {"name": str(tmp_path / "big")}


@pytest.mark.slow
def test_check_tries_a_teacher(tmp_path, tiny_model, teacher, commands):
    process = commands.start("check", write_project(tmp_path, tiny_model, rewards={"big": teacher}))
    assert process.wait(150) == 0, process.log.read_text()
    assert "big -" in process.log.read_text()
