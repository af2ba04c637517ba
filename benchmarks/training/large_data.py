"""The seconds from `rewardstream run` to its first step on 1,000,000 rows, at the start and on a resume.

Beside it is release 0.1, from this checkout's history, which holds all rows and tokenizes every prompt at each start.
That takes minutes, so the release runs on a few rows and on a tenth of the rows, and the difference is scaled up.
"""

import compileall
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.support.processes import COMMAND, memory_of
from benchmarks.support.report import row

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASE = "d2020d6"
FEW_ROWS, SOME_ROWS, ROWS = 100, 100_000, 1_000_000
WORDS = "Maya buys sells keeps 12 48 7 apples pencils tickets at for each week and half of them twice as many dollars"


def write_rows(path: Path, count: int) -> None:
    """The prompts have 20 to 70 words, as those of GSM8K do. One in a thousand is ten times as long."""
    rng, words = random.Random(0), WORDS.split()
    with path.open("w") as file:
        for number in range(count):
            question = " ".join(rng.choices(words, k=rng.randint(20, 70) * (1 if number % 1000 else 10)))
            file.write(json.dumps({"prompt": f"{number}. {question}?", "ground_truth": str(number), "level": 3}) + "\n")


def write_config(folder: Path) -> Path:
    """The model is tiny, so that loading it takes no time, and has a real tokenizer and chat template."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(folder / "model")
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"max_prompt_tokens": 512},
        "rollout": {"group_size": 2, "max_new_tokens": 2},
        "rewards": {"exact": "exact"},
        "trainer": {"steps": 1, "groups_per_step": 2},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def until_step(config: Path, rows: int, step: int, release: str | None = None) -> tuple[float, float]:
    """Runs until `step`, and returns the seconds to that step, and the peak MB of the producer with its helpers."""
    data = config.with_name(f"{rows}.jsonl")
    command = [*COMMAND, "run", str(config), f"trainer.steps={step}", f"data.train={data}", f"output={data}.out"]
    metrics = Path(f"{data}.out/metrics.jsonl")
    variables = {"HF_ASSETS_CACHE": str(config.with_name("cache"))} | ({"PYTHONPATH": release} if release else {})
    began, seconds, peak = time.monotonic(), 0.0, 0.0
    with tempfile.TemporaryFile("w+") as log:
        with psutil.Popen(
            command, stdout=subprocess.DEVNULL, stderr=log, env=os.environ | variables, cwd=data.parent
        ) as run:
            while run.poll() is None:
                if not seconds and metrics.exists() and metrics.read_text().count('"time/step"') == step:
                    seconds = time.monotonic() - began
                if not seconds:
                    peak = max(peak, memory_of(child.pid for child in run.children() if _is_producer(child)))
                time.sleep(0.2)
        if run.returncode:
            log.seek(0)
            sys.exit(log.read())
    return seconds, peak


def _is_producer(process: psutil.Process) -> bool:
    try:
        return "producer" in process.cmdline()
    except psutil.Error:
        return False


def main() -> None:
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as release:
        source = subprocess.run(
            ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "x", "-C", release], input=source.stdout, check=True)
        compileall.compile_dir(release, quiet=2)
        config = write_config(folder := Path(name))
        for rows in (FEW_ROWS, SOME_ROWS, ROWS):
            write_rows(folder / f"{rows}.jsonl", rows)
        few, some = (until_step(config, rows, 1, release) for rows in (FEW_ROWS, SOME_ROWS))
        start, resume = until_step(config, ROWS, 1), until_step(config, ROWS, 2)
    for unit, title in enumerate(("s to the first step", "the producer's peak MB")):
        scaled = [few[unit] + (some[unit] - few[unit]) * ROWS / SOME_ROWS]
        row(f"A start on {ROWS:,} rows, {title}", [start[unit]], "release 0.1, scaled", scaled)
        row(f"A resume, {title}", [resume[unit]], "release 0.1, scaled", scaled)
        row(f"A resume, {title}", [resume[unit]], f"release 0.1 on {FEW_ROWS} rows", [few[unit]])
