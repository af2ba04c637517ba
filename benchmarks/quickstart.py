"""Run the quickstart on several seeds, and report what it learnt, its time and its memory.

python benchmarks/quickstart.py [SEED...]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-P", "-m", "rewardstream"]
FLOOR_COPIES = 5  # the sampler's weights; the trainer's weights, gradients and two moments of AdamW


def memory_of(process: psutil.Process) -> int:
    """Proportional set sizes, so that a page which processes share counts once. Needs Linux."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def measure(seed: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*COMMAND, "init", folder], check=True, capture_output=True)
        began, peak = time.monotonic(), 0
        with (folder / "log").open("w") as log:
            run = psutil.Popen([*COMMAND, "run", folder / "config.yaml", f"seed={seed}"], stdout=log, stderr=log)
            while run.poll() is None:
                peak = max(peak, memory_of(run))
                time.sleep(2)
        seconds = time.monotonic() - began
        if run.returncode:
            sys.exit((folder / "log").read_text())
        output = folder / "runs/quickstart"
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
        floor = FLOOR_COPIES * (output / "final/model.safetensors").stat().st_size
    before, after = (line["eval/correct"] for line in lines if "eval/correct" in line)
    return f"| {seed} | {before:.3f} → {after:.3f} | {seconds:.0f} | {peak / 1e9:.1f} GB | {peak / floor:.1f} |"


if __name__ == "__main__":
    print("| Seed | eval/correct | Seconds | Peak memory | Memory / floor |\n| --- | --- | --- | --- | --- |")
    for seed in sys.argv[1:] or ["0", "1", "2"]:
        print(measure(seed), flush=True)
