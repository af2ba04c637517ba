"""Runs in TRL's environment: `GRPOTrainer` on the project of the benchmark `whole_step`, with the given settings."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
sys.path.insert(0, str(folder))
import rewards  # noqa: E402

ends: list[float] = []


class WholeStepClock(TrainerCallback):
    """A callback that records when each step ends."""

    def on_step_end(self, *_: Any, **__: Any) -> None:
        ends.append(time.perf_counter())


def reward(completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **_: Any) -> list[float]:
    assert {len(ids) for ids in completion_ids} == {settings["max_completion_length"]}
    return [rewards.noise(SimpleNamespace(response=chat[-1]["content"])) for chat in completions]


config = GRPOConfig(
    str(folder / "trl"), gradient_checkpointing=False, optim="adamw_torch_fused", use_cpu=True, save_strategy="no",
    report_to="none", **settings,
)  # fmt: skip
data = Dataset.from_list([json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()])
GRPOTrainer(
    str(folder / "model"), reward_funcs=reward, args=config, train_dataset=data, callbacks=[WholeStepClock()]
).train()
print("\nRESULT", json.dumps((ends[-1] - ends[0]) / (len(ends) - 1)))
