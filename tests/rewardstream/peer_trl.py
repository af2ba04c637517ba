"""A script for TRL's environment. It trains three steps with the trainer that a given program creates.

It prints the mean reward of each step, as TRL has logged it and as computed directly from the completions.
"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, program, folder = sys.argv[1:]


def direct(completions, answer, **_):
    return [truth + completion[-1]["content"].count("a") for completion, truth in zip(completions, answer, strict=True)]


def trainer_with_direct(model, reward_funcs, **options):
    return GRPOTrainer(model, reward_funcs=[reward_funcs, direct], **options)


rows = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n}?"}], "answer": 10 + n} for n in range(8)])
config = GRPOConfig(
    folder, max_steps=3, per_device_train_batch_size=8, num_generations=4, max_completion_length=8, logging_steps=1,
    use_cpu=True, bf16=False, save_strategy="no", report_to="none",
)  # fmt: skip
names = {"GRPOTrainer": trainer_with_direct, "model": model, "args": config, "dataset": rows}
exec(Path(program).read_text(), names)
names["trainer"].train()
means = {
    name: [line[key] for line in names["trainer"].state.log_history if key in line]
    for name, key in (("ours", "rewards/rewardstream/mean"), ("direct", "rewards/direct/mean"))
}
print("\nRESULT", json.dumps(means))
