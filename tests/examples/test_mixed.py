"""The example that mixes maths, code and a rubric. A scripted server stands in for the judge."""

import asyncio
import json
import re

import pytest

from infra.messages.sample import Sample
from infra.settings.load import load_config
from producers.data.dataset import rows_of
from rewardstream import Client
from rewardstream.check.command import check_config
from tests.support.endpoint import Endpoint, says
from tests.support.files import eval_lines, step_lines
from tests.support.judges import filled_in, responses_in
from tests.support.parts import ROOT, program
from tests.support.run import run_roles

CONFIG = ROOT / "examples/mixed/config.yaml"


def judge(prompt, _):
    """Find no fault, which is the first criterion, and find all the others met unless the response is "No."."""
    count = len(re.findall(r"^\d+\. It ", prompt, re.MULTILINE))
    return says(filled_in(prompt, [False] + [responses_in(prompt) != ["No."]] * (count - 1)))


@pytest.fixture
def config(tmp_path, tiny_model, redis_server, run_name, monkeypatch):
    """The example's config, with its judge named as its README shows."""
    program("bwrap")
    with Endpoint(judge) as server:
        monkeypatch.setenv("REWARDSTREAM_REWARDS__RUBRIC__SERVER__MODEL", "stand-in")
        monkeypatch.setenv("REWARDSTREAM_REWARDS__RUBRIC__SERVER__URLS", json.dumps([f"{server.url}/v1"]))
        places = [f"run={run_name}", f"redis.url={redis_server.url}", f"output={tmp_path / 'out'}"]
        yield load_config(CONFIG, [*places, f"model.name={tiny_model}", "trainer.steps=1", "rollout.max_new_tokens=4"])


@pytest.mark.slow
async def test_the_example_passes_check_and_trains_a_step(config, tmp_path, capsys):
    assert await check_config(config, asyncio.Event(), debug=False) == 0
    assert "maths.csv: 24 rows, 50% of the prompts" in capsys.readouterr().out
    await run_roles(config)
    [line] = step_lines(tmp_path)
    names = ("maths", "code", "writing")
    assert [line[f"source/{name}/groups"] for name in names] == [2, 1, 1]
    assert (line["samples/trained"], line["source/writing/reward/mean"], line["source/code/reward/mean"]) == (16, 1, 0)
    assert [eval_lines(tmp_path)[-1][f"eval/source/{name}/failed"] for name in names] == [0, 0, 0]


@pytest.mark.slow
def test_each_source_rewards_a_right_response_and_not_a_wrong_one(config):
    right = {"maths": "That leaves 100.", "code": "```python\ndef double(n):\n    return 2 * n\n```", "writing": "Ice…"}
    samples = []
    for source in config.data.train:
        _, row = next(rows_of(source, config.data.columns, needs_ground_truth=False))
        columns = {"ground_truth": row.ground_truth, "data_source": row.data_source, "extra": row.extra}
        samples += [Sample(prompt=row.prompt, response=text, **columns) for text in (right[row.data_source], "No.")]
    rewards = {name: reward.model_dump(exclude_unset=True) for name, reward in config.rewards.items()}
    with Client.start(rewards) as client:
        assert [score.reward for score in client.score(samples)] == [1, 0] * 3
