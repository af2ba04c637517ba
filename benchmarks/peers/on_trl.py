"""Runs in TRL's environment: `GRPOTrainer` on a quickstart project's model, prompts, rewards and batch."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

model, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
sys.path.insert(0, str(folder))
import rewards  # noqa: E402

ends: list[float] = []


class QuickstartClock(TrainerCallback):
    """A callback that records the time of each step."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        ends.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        ends.append(time.perf_counter())


def reward(completions: list[str], completion_ids: list[list[int]], ground_truth: list[Any], **_: Any) -> list[float]:
    samples = [
        SimpleNamespace(final=text, ground_truth=truth, stop_reason="end" if ids[-1] == end else "length")
        for text, ids, truth in zip(completions, completion_ids, ground_truth, strict=True)
    ]
    return [rewards.correct(sample) + 0.5 * rewards.well_formed(sample) for sample in samples]


def rendered(row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": tokenizer.apply_chat_template(row["prompt"], tokenize=False, continue_final_message=True)}


tokenizer = AutoTokenizer.from_pretrained(model)
end = tokenizer.eos_token_id
rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
# Its best settings here: no recomputation, fp32 on a CPU, and micro-batches, which save memory.
config = GRPOConfig(
    str(folder / "trl"), max_steps=steps, per_device_train_batch_size=8, gradient_accumulation_steps=8,
    num_generations=8, max_completion_length=6,
    learning_rate=1e-5, gradient_checkpointing=False, bf16=torch.cuda.is_available(), optim="adamw_torch_fused",
    use_cpu=not torch.cuda.is_available(), model_init_kwargs={"dtype": "float32"}, save_strategy="no", report_to="none",
)  # fmt: skip
data = Dataset.from_list([row | rendered(row) for row in rows])
GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=data, callbacks=[QuickstartClock()]).train()
print("\nRESULT", json.dumps((ends[-1] - ends[0]) / steps))
