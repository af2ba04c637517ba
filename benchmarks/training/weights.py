"""Weights in a real run of the quickstart: the size of a delta, and how long publishing and saving hold up a step."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.support.report import REPEATS, row
from benchmarks.training.quickstart import run
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.codec import encode
from infra.weights.remote.downloader import Downloader
from infra.weights.remote.manifest import Manifest

RATES = ("1e-6", "1e-5")
CHECKPOINT_EVERY = 2
STEPS = CHECKPOINT_EVERY * REPEATS + 1  # The last step's weights are not published.

Tensors = dict[str, torch.Tensor]


def train(folder: Path, rate: str) -> list[dict[str, Any]]:
    """Runs the quickstart, and returns its metrics. `kept/` gets a link to each object that the trainer uploads."""
    settings = {"weights_url": folder / "store", "weights_cache": folder / "cache", "learning_rate": rate}
    settings |= {"steps": STEPS, "checkpoint_every": CHECKPOINT_EVERY, "keep_checkpoints": 2}
    overrides = [
        "rollout.dtype=bfloat16",
        "data.eval=[]",
        *(f"trainer.{key}={value}" for key, value in settings.items()),
    ]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(run, folder / "project", *overrides)
        while not running.done():
            for path in folder.glob("store/*/*"):
                (link := folder / "kept" / path.parent.name / path.name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    os.link(path, link)
            time.sleep(0.2)
        return running.result()[0]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def report_deltas(folder: Path, rate: str, trained: Tensors) -> None:
    """Apply the deltas as an agent worker does. The result must be the checkpoint's weights, rounded to bf16."""
    uploads = [Manifest.model_validate_json(path.read_bytes()) for path in sorted(folder.glob("kept/*/*.json"))]
    downloader = Downloader(Bucket(str(folder / "kept")), folder / "worker")
    full, *patches = [seconds(lambda upload=upload: downloader.download(upload.id)) for upload in uploads]
    with downloader.reading(uploads[-1].id) as copy:
        built, whole = load_file(copy / "model.safetensors"), (copy / "model.safetensors").stat().st_size / 1e6
    rounded = {name: tensor.bfloat16() for name, tensor in trained.items()}
    if built.keys() != rounded.keys() or not all(
        torch.equal(built[name].view(torch.int16), rounded[name].view(torch.int16)) for name in built
    ):
        sys.exit(f"the deltas up to {uploads[-1].id} do not give the trainer's weights")
    sizes = [sum(path.stat().st_size for path in folder.glob(f"kept/*/{each.id}.*")) / 1e6 for each in uploads]
    listed = ", ".join(f"{each.id[:6]}: {size:.2f}" for each, size in zip(uploads, sizes, strict=True))
    print(f"At {rate}, the result is equal bit for bit. MB of each upload: {listed}", file=sys.stderr)
    row(f"The weights in bf16, at a rate of {rate}, MB", [whole] * len(patches), "a delta", sizes[1:])
    row(f"Applying a delta at {rate}, s", patches, "unpacking a full set", [full] * len(patches))


def report_later_delta(rate: str, trained: Tensors) -> None:
    """Simulate a later step. The first steps start from values that bf16 holds exactly, so few cross to another."""
    whole, sizes = 2 * sum(tensor.numel() for tensor in trained.values()) / 1e6, [0.0] * REPEATS
    for tensor in trained.values():
        for repeat in range(REPEATS):
            before = tensor.flatten() * (1 + torch.rand(tensor.numel()) / 2**7)
            after = before + float(rate) * (2 * torch.randint_like(before, 2) - 1)
            sizes[repeat] += len(encode(*(each.bfloat16().view(torch.uint8).numpy() for each in (after, before)))) / 1e6
    row(f"The weights, in a simulated later step at {rate}, MB", [whole] * REPEATS, "a delta", sizes)


def report_waits(lines: list[dict[str, Any]], trained: Tensors) -> None:
    """Compare the trainer's waits with its update, and with a bare copy of the same tensors on one thread."""
    torch.set_num_threads(1)
    trained = {name: tensor.clone() for name, tensor in trained.items()}
    spare = {name: tensor.bfloat16() for name, tensor in trained.items()}
    copies = {
        "publish": lambda: [spare[name].copy_(tensor) for name, tensor in trained.items()],
        "checkpoint": lambda: [tensor.clone() for tensor in trained.values() for _ in ("weight", "mean", "variance")],
    }
    saving = [line for line in lines if line["step"] % CHECKPOINT_EVERY == 0]
    for part, work, steps in (("publish", "Publishing", lines[:-1]), ("checkpoint", "A checkpoint", saving)):
        waits, updates = ([line[f"time/{key}"] for line in steps] for key in (part, "update"))
        copy = statistics.median(seconds(copies[part]) for _ in range(REPEATS))
        row(f"{work} holds up the trainer, s", waits, "one copy", [copy] * len(waits))
        row("The same, less one copy, s", [wait - copy for wait in waits], "the update", updates)


def main() -> None:
    for rate in RATES:
        with tempfile.TemporaryDirectory() as name:
            lines = train(folder := Path(name), rate)
            trained = load_file(folder / f"project/runs/quickstart/checkpoints/{STEPS - 1:06d}/model-0.safetensors")
            report_deltas(folder, rate, trained)
            report_later_delta(rate, trained)
            if rate == RATES[0]:
                report_waits(lines, trained)
