"""The page on real runs: a run that a reward stops, its resume and its rewind, and a second run beside it."""

import json
import re
import shutil
from functools import partial

import pytest
from playwright.sync_api import expect

from infra.errors import RunError
from tests.support.dashboard import Dashboard, beside_playwright, chart
from tests.support.files import eval_lines, read_jsonl, write_code, write_jsonl, write_project
from tests.support.processes import wait_for
from tests.support.run import run_in_process

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

SECRET = "correct-horse-battery"
LARGE_TESTS = "assert solve(1) == 1\n" * 500 + "the last test"
CODE = """
    from rewardstream import PerToken

    async def two_turns(chat):
        for turn in range(2):
            await chat.generate()
            if chat.extra["row"] == 1:
                raise OSError("the environment is gone")
            chat.reward(turn + 1)
            chat.add("user", "b")

    def rising(sample, api_key):
        return PerToken(range(sample.token_count))

    def broken(sample):
        return sample.extra["label"]
"""
SLOW_LOSS = """
    import time

    def loss(log_probs, advantage):
        time.sleep(0.25)
        return -advantage * log_probs
"""


@pytest.fixture
def train(tmp_path, tiny_model, redis_server):
    """A function that trains a project of two turns, with its arguments as overrides."""
    rewards = {
        "letters": "rewards.py:letters",
        "turns": "environment",
        "rising": {"use": "more.py:rising", "kwargs": {"api_key": SECRET}},
        "broken": {"use": "more.py:broken", "pool": "trial"},
    }
    sections = {"agents": {"game": "more.py:two_turns"}, "scoring": {"pools": {"trial": {"shadow": True}}}}
    data = {"train": "train.jsonl", "shuffle": False}
    path = write_project(tmp_path, tiny_model, rewards=rewards, data=data, **sections)
    write_code(tmp_path / "more.py", CODE)
    write_jsonl(
        tmp_path / "train.jsonl", [{"prompt": f"{n}?", "row": n, "ground_truth": LARGE_TESTS} for n in range(40)]
    )
    return partial(beside_playwright, run_in_process, path, redis_server, "trainer.checkpoint_every=2")


def test_the_page_follows_a_run_through_a_fatal_reward_a_resume_and_a_rewind(commands, tmp_path, page, train):
    (tmp_path / "bug").touch()
    with pytest.raises(RunError, match="ZeroDivisionError"):
        train("trainer.steps=4")
    url = (dashboard := Dashboard(commands, "out")).url
    page.goto(url)
    expect(page.locator("#notices")).to_contain_text("An error has stopped the run: 16 of the 16 samples of step 3")
    expect(page.locator(".notice.good")).to_have_count(0)
    page.get_by_role("link", name="See the cause").click()
    expect(fatal := page.locator(".failure").first).to_contain_text(re.compile("ZeroDivisionError.*stopped the run"))
    expect(fatal.locator("pre")).to_contain_text("return 1 / 0")
    fatal.get_by_role("link", name="The first").click()
    expect(page.locator(".message p").first).to_have_text("8?")
    expect(page.locator("details", has_text="ground truth")).to_contain_text("the last test")

    page.goto(f"{url}#failures")
    page.locator(".failure", has_text="the environment is gone").get_by_role("link", name="The first").click()
    expect(page.locator(".message .role")).to_have_text(["user", "assistant"])

    first = read_jsonl(tmp_path / "out/archive/000001.jsonl")[0]
    page.goto(f"{url}#sample?id={first['id']}")
    expect(page.locator(".chip.turn")).to_have_text(["turn 1 1", "turn 2 2"])
    page.get_by_role("link", name="Values by token").click()
    expect(page.locator(".token")).to_have_count(first["token_count"])
    last_reply = page.locator(".tokens .message p").last.text_content().replace("↵", "")
    assert re.sub(r"<\w+>", "", last_reply) == re.sub(r"<\w+>", "", first["response"])
    page.locator(".token").nth(1).hover()
    expect(page.locator(".readout")).to_contain_text(re.compile(r"value 1 · log-probability -\d"))

    page.goto(f"{url}#failures")
    (tmp_path / "bug").unlink()
    train("trainer.steps=4", "trainer.learning_rate=0.02")
    expect(page.locator("#place")).to_have_text("step 4 of 4")
    expect(page.locator("main")).not_to_contain_text("ZeroDivisionError")
    expect(page.locator(".failure", has_text="shadow pool trial").locator("pre")).to_contain_text('extra["label"]')
    page.get_by_role("link", name="Settings").click()
    expect(page.locator("article", has_text="was resumed").locator("tbody tr")).to_have_text(
        ["trainer.learning_rate20.010.02"]
    )

    page.get_by_role("link", name="Samples").click()
    expect(page.locator("#total")).to_contain_text("64 samples")
    shutil.rmtree(tmp_path / "out/checkpoints/000004")
    train("trainer.steps=3")
    expect(page.locator("#total")).not_to_contain_text("64 samples")
    wait_for(lambda: dashboard.get("page/samples")["count"] == 48)
    shadows = [(line["id"], line["step"]) for line in read_jsonl(tmp_path / "out/shadow.jsonl")]
    assert len(set(shadows)) == len(shadows) and max(step for _, step in shadows) <= 3
    assert SECRET not in (tmp_path / "out/config.resolved.json").read_text()


def test_a_run_on_two_ranks_is_followed_by_its_folder_beside_a_finished_one_and_a_baseline(
    commands, tmp_path, page, tiny_model, redis_server, run_name
):
    path = write_project(tmp_path, tiny_model)
    baseline = json.loads(commands.run("eval", "config.yaml", "--model", tiny_model).stdout)
    beside_playwright(run_in_process, path, redis_server, "trainer.steps=2")
    assert baseline == eval_lines(tmp_path)[0], "the starting model is what the run evaluates first"

    write_code(tmp_path / "slow.py", SLOW_LOSS)
    settings = [f"run={run_name}", "output=second", f"redis.url={redis_server.url}", "trainer.learning_rate=0.02"]
    commands.start("run", "config.yaml", *settings, "trainer.devices=[cpu,cpu]", "trainer.loss=slow.py:loss")
    wait_for((tmp_path / "second/archive/000001.jsonl").exists)
    page.goto(Dashboard(commands, "out", "second").url)
    expect(page.locator(".verdict").first).to_have_text("out: The run is done, at step 2.")
    expect(page.get_by_label("The stages of second").locator(".stage h2")).to_have_text(
        ["generating1 worker", "scoring1 worker", "training2 ranks"]
    )
    advice = re.compile(r"second: Training is the bottleneck: about ([3-9]|1\d) ranks in trainer.devices would keep up")
    expect(page.locator(".verdict").last).to_contain_text(advice, timeout=120_000)
    expect(page.locator("article", has_text="Settings that differ").locator("tbody tr")).to_have_text(
        [
            "trainer.steps230",
            re.compile("trainer.lossclipped.*slow.py:loss"),
            "trainer.learning_rate0.010.02",
            'trainer.devices[]["cpu","cpu"]',
        ]
    )
    expect(chart(page, "reward/mean").locator(".legend button")).to_have_text(["out", "second"])
    expect(chart(page, "eval/mean").locator(".legend button")).to_have_text(["out", "second", re.compile("^baseline ")])
    page.locator("tr", has_text="baseline ").get_by_role("link").first.click()
    expect(page.locator("#total")).to_contain_text("6 samples")

    page.locator(".sample-list .id").first.click()
    page.get_by_role("link", name="This prompt over training").click()
    expect(page.locator(".columns .bar b")).to_have_text(["out", "second"])
    resolved = (tmp_path / "second/config.resolved.json").read_text()
    assert str(redis_server.socket) not in resolved and json.loads(resolved)["versions"]["torch"]
