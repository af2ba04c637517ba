"""The admission of prompts, and the limit on their length."""

import asyncio
import re

import pytest

from infra.errors import InputError, RunError
from infra.messages.codec import decode
from infra.messages.types import Progress, Prompt, Row
from infra.settings.load import load_config
from infra.streams.broker import Broker
from producers.producer import Producer
from rewardstream.check.command import check_config
from tests.support.files import write_jsonl, write_project
from tests.support.processes import eventually
from trainer.lease import TrainerLease


async def admitted(server, run, producers, progresses, count):
    async with Broker(server.url, run) as broker, TrainerLease(broker) as lease:
        serving = [asyncio.create_task(producer.serve(broker)) for producer in producers]
        for progress in progresses:
            await lease.publish(progress)
            await asyncio.sleep(0.2)
        await eventually(lambda: server.client.xlen(broker.keys.prompts) >= count)
        assert not any(task.done() for task in serving)
        return [decode(Prompt, fields) for _, fields in server.client.xrange(broker.keys.prompts)]


async def test_two_producers_send_each_admitted_prompt_once(any_server, run_name, tmp_path, tiny_model):
    config = load_config(write_project(tmp_path, tiny_model))
    progresses = [Progress(policy_version=0, admit_until=8, phase="eval")] * 2
    progresses.append(Progress(policy_version=1, admit_until=12))
    prompts = await admitted(any_server, run_name, [Producer(config), Producer(config)], progresses, 18)
    assert [p.meta.id for p in prompts] == [f"eval-0-{n}" for n in range(6)] + [f"train-{n}" for n in range(12)]
    assert [(p.meta.step, p.meta.policy_version) for p in prompts[6::4]] == [(1, 0), (2, 0), (3, 1)]
    assert len({p.row.prompt for p in prompts}) == 18


async def test_over_long_prompts_are_left_out_or_refused(fakeredis_server, run_name, tmp_path, tiny_model, caplog):
    path = write_project(tmp_path, tiny_model)
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": "a" * length} for length in (7, 8, 6)])  # the template adds 3
    producer = Producer(load_config(path, ["data.max_prompt_tokens=10", "data.shuffle=false"]))
    prompts = await admitted(fakeredis_server, run_name, [producer], [Progress(policy_version=0, admit_until=4)], 4)
    assert [len(prompt.row.prompt) for prompt in prompts] == [7, 6, 7, 6]
    assert "left out 1 of 3 prompts with more than 10 tokens" in caplog.text
    with pytest.raises(InputError, match="line 2: the prompt has 11 tokens, and the limit is 10"):
        Producer(load_config(path, ["data.max_prompt_tokens=10", "data.overlong=error"]))
    with pytest.raises(InputError, match=r"all the others have more than 4 tokens \(the context"):
        Producer(load_config(path, ["rollout.max_new_tokens=16380"]))


def test_a_prompt_that_the_template_refuses_is_named(tmp_path, tiny_model):
    path = write_project(tmp_path, tiny_model)
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": "a"}, {"prompt": [{"role": "robot", "content": "a"}]}])
    with pytest.raises(InputError, match=r"line 2: .* unknown role"):
        Producer(load_config(path))


async def test_rows_that_no_reward_applies_to_are_named_with_the_rewards_sources(
    fakeredis_server, run_name, tmp_path, tiny_model, caplog
):
    rewards = {
        "tests": {"use": "length", "data_sources": ["code", "sums"]},
        "candidate": {"use": "length", "pool": "trial"},
    }
    sections = {"rewards": rewards, "scoring": {"pools": {"trial": {"shadow": True}}}}
    data = {"train": "train.csv", "eval": "eval.jsonl"}
    config = load_config(write_project(tmp_path, tiny_model, data=data, **sections))
    (tmp_path / "train.csv").write_text('prompt,Data Source\na,"sums "\nb,Code\nc,code\nd,Code\n')
    write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "e"}])
    message = (
        f"no reward applies to the data_source 'Code' (2 rows, from {tmp_path}/train.csv, line 3), or to rows without "
        f"a data_source (1 row: {tmp_path}/eval.jsonl, line 1), so those samples are skipped. "
        "The rewards' data_sources are 'code', 'sums'"
    )
    await admitted(fakeredis_server, run_name, [Producer(config)], [Progress(policy_version=0, admit_until=4)], 4)
    assert message in caplog.text
    with pytest.raises(RunError, match=re.escape(message)):
        await check_config(config, asyncio.Event(), debug=False)


def test_a_csv_files_source_names_are_trimmed_and_still_match_a_config_that_has_the_space(tmp_path, tiny_model):
    data = {"train": "train.csv", "columns": {"data_source": "topic"}}
    path = write_project(tmp_path, tiny_model, data=data, rewards={"r": {"use": "length", "data_sources": "sums "}})
    (tmp_path / "train.csv").write_text('prompt,topic,note\n"a ",sums ,"b "\n')
    producer = Producer(load_config(path))
    assert producer.train[:] == [Row(prompt="a ", data_source="sums", extra={"note": "b "})]
    assert producer.unrewarded.describe() is None
