"""A whole step on long samples, from generation to publishing, beside TRL's `GRPOTrainer`."""

import json
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers

from benchmarks.support.processes import COMMAND, peer_command, result_in, watched
from benchmarks.support.report import REPEATS, row
from benchmarks.support.workload import MODEL
from rewardstream.launcher.cores import thread_environment, usable_cores

PROMPT_TOKENS = REPLY_TOKENS = 256
GROUP_SIZE = 8
STEPS = 2
"""The first step is not timed. The second has the optimizer's state in memory, as all later ones do."""
LEARNING_RATE = 1e-6

TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL in fp32": {"bf16": False, "model_init_kwargs": {"dtype": "float32"}},
    "TRL with bf16 weights": {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}},
}
MICRO_BATCH = 4
"""The number of samples in a forward pass, on both sides."""

REWARD = '''import zlib


def noise(sample):
    """A number that differs between responses, so that every group has signal."""
    return zlib.crc32(sample.response.encode()) / 2**32
'''


def write_project(folder: Path) -> None:
    """The model's token for the end of a reply is one that it never writes, so every reply has the full length."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL, eos_token="<empty_output>")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")

    def chat(words: list[str]) -> list[dict[str, str]]:
        return [{"role": "user", "content": " ".join(["Write a story with these words:", *words])}]

    def length(words: list[str]) -> int:
        return len(tokenizer.apply_chat_template(chat(words), add_generation_prompt=True)["input_ids"])

    words, chance = ["cat", "dog", "house", "river", "tree", "stone", "light", "road"], random.Random(0)
    prompts = [chance.choices(words, k=PROMPT_TOKENS - length([])) for _ in range(STEPS)]
    assert {length(prompt) for prompt in prompts} == {PROMPT_TOKENS}
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": chat(prompt)}) + "\n" for prompt in prompts))
    (folder / "rewards.py").write_text(REWARD)
    config: dict[str, Any] = {
        "output": "output",
        "model": {"name": str(folder / "model")},
        "data": {"train": "train.jsonl"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": REPLY_TOKENS},
        "rewards": {"noise": "rewards.py:noise"},
        # Without staleness, a step's time includes the generation of its own samples.
        "trainer": {"steps": STEPS, "groups_per_step": 1, "max_staleness": 0, "learning_rate": LEARNING_RATE},
    }
    config["trainer"]["micro_batch_tokens"] = PROMPT_TOKENS + MICRO_BATCH * REPLY_TOKENS
    (folder / "config.yaml").write_text(json.dumps(config))


def ours(folder: Path, *overrides: str) -> tuple[float, float]:
    """Returns the seconds of a step, and the peak memory of the whole run."""
    peak = watched([*COMMAND, "run", "--fresh", folder / "config.yaml", *overrides], every=1).peak_memory
    steps = [json.loads(line) for line in (folder / "output/metrics.jsonl").open()]
    assert all(step["groups/with_signal"] == 1 and step["response/tokens"] == REPLY_TOKENS for step in steps)
    return statistics.mean(step["time/step"] for step in steps[1:]), peak


def trl(command: list[str], folder: Path, settings: dict[str, Any], micro_batch: int) -> tuple[float, float]:
    batch = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": GROUP_SIZE // micro_batch}
    work: dict[str, Any] = {"max_steps": STEPS, "num_generations": GROUP_SIZE, "max_completion_length": REPLY_TOKENS}
    # TRL also ends a reply at the chat template's own token for the end of a turn.
    work |= {"generation_kwargs": {"min_new_tokens": REPLY_TOKENS}}
    script, options = Path(__file__).parents[1] / "peers/on_trl_step.py", settings | batch | work
    variables = thread_environment(usable_cores())  # what `run` gives its roles
    finished = watched([*command, script, folder, json.dumps(options)], every=1, variables=variables)
    return result_in(finished.output), finished.peak_memory


def main() -> None:
    command, found = peer_command("TEST_TRL"), defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name))
        for _ in range(REPEATS):
            found["ours"].append(ours(folder))
            for peer, settings in TRL_SETTINGS.items() if command else ():
                found[peer].append(trl(command, folder, settings, MICRO_BATCH))
    work = f"A whole step on {GROUP_SIZE} samples of {PROMPT_TOKENS} + {REPLY_TOKENS} tokens"
    for column, unit in enumerate(("s", "peak MB")):
        for peer in TRL_SETTINGS:
            mine, theirs = ([result[column] for result in found[side]] for side in ("ours", peer))
            row(f"{work}, {unit}", mine, peer, theirs)
