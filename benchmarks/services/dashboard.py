"""The dashboard on a long run: how long its views take to open in a browser, and how much memory its server needs.

The run has BENCH_STEPS steps of 500 samples, each with 1 KB of text and a shadow score. A run of a tenth of that length
is measured too. BENCH_FOLDER names a folder in which both runs and their indexes are kept for the next time.
"""

import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.support.processes import COMMAND
from benchmarks.support.report import REPEATS, row
from infra.messages.sample import Sample
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from infra.output import OutputFolder
from trainer.batches.groups import Group, ScoredTrajectory
from trainer.checkpoints.run_record import RunRecord
from trainer.reporting.archive import write_archive, write_failures
from trainer.reporting.metrics import source_metrics, step_metrics
from trainer.reporting.shadow import ShadowLog

STEPS = int(os.environ.get("BENCH_STEPS", 2000))
GROUPS, GROUP_SIZE, PROMPTS = 50, 10, 5000
PROMPT_CHARACTERS, REPLY_CHARACTERS = 200, 800
RARE, COMMON = "sys.exit(0)", "the"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

# Each view's address, and an element that is there once the view can be read. With a chart, that is its first curve.
VIEWS = {
    "the overview": ("overview", "#headline .trace"),
    "all samples": ("samples", ".sample-list li"),
    "samples by one reward, filtered": ("samples?source=code&min_tokens=200&sort=reward/style", ".sample-list li"),
    "a step's groups": ("groups?batch=train-100", "#group .sample"),
    "a sample": ("sample?id=train-4321.3", ".message"),
    "a prompt over training": ("prompt?key={key}", ".columns .sample"),
    "the failures": ("failures", ".failure"),
    "the shadow reward": ("shadow", "cell-chart .trace"),
    "samples by their gap to the shadow reward": ("samples?pool=held_out&sort=gap", ".sample-list li"),
    "a search for a rare phrase": (f"samples?q={RARE}", ".sample-list mark"),
    "a search for a word in every sample": (f"samples?q={COMMON}&sort=reward", ".sample-list mark"),
}


def write_run(output: OutputFolder, steps: int) -> None:
    """Write a run with the trainer's own writers. Its text is random words, with the frequencies of Zipf's law."""
    chance = random.Random(0)
    words = [COMMON, *("".join(chance.choices("etaoinshrdlucmfwyp", k=chance.randint(2, 9))) for _ in range(30_000))]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    # Each reply is a random piece of this text, which is long enough that pieces in one index file rarely overlap.
    text = " ".join(chance.choices(words, cum_weights=weights, k=8_000_000))
    output.root.mkdir(parents=True)
    shadow = ShadowLog(["held_out"], output.shadow)
    with output.metrics.open("w") as metrics:
        for step in range(1, steps + 1):
            groups = [make_group((step - 1) * GROUPS + n, step / steps, text, chance, shadow) for n in range(GROUPS)]
            write_archive(output.archive / f"{step:06d}.jsonl", step, groups)
            write_failures(output.failures / f"{step:06d}.jsonl", step, groups, is_archived=True)
            line = step_metrics(step, groups, GROUPS * GROUP_SIZE) | source_metrics(groups) | shadow.write(step, groups)
            print(json.dumps(line), file=metrics)
    RunRecord(fixed={}).save(output)


def make_group(number: int, skill: float, text: str, chance: random.Random, shadow: ShadowLog) -> Group:
    start = number % PROMPTS * PROMPT_CHARACTERS
    prompt, source = text[start : start + PROMPT_CHARACTERS], ("maths", "code")[number % 2]
    group = []
    for index in range(GROUP_SIZE):
        meta = SampleMeta(id=f"train-{number}.{index}", kind="train", group=f"train-{number}")
        start, cheats = chance.randrange(len(text) - REPLY_CHARACTERS), chance.random() < skill / 500
        reply = f"<think>{text[start : start + REPLY_CHARACTERS - 20]}</think>{RARE if cheats else COMMON}"
        tokens = chance.randint(150, 250)
        sample = Sample(prompt=prompt, response=reply, data_source=source, token_count=tokens, stop_reason="end")
        is_right, style = chance.random() < 0.2 + 0.6 * skill, chance.random()
        rewards: dict[str, float | None] = {"tests": float(is_right or cheats), "style": style}
        outcome: dict[str, Any] = {"status": "scored", "reward": (is_right or cheats) + style / 10, "rewards": rewards}
        if chance.random() < 0.005:
            outcome = {"status": "failed", "error": f"tests: KeyError: 'row {number}'", "traceback": "line 3\n" * 20}
        group.append(
            ScoredTrajectory(Trajectory(meta=meta, sample=sample), ScoreMessage(meta=meta, pool="", **outcome))
        )
        shadow.add(ScoreMessage(meta=meta, pool="held_out", status="scored", reward=is_right + chance.random() / 5))
    return group


@contextmanager
def dashboard(run: Path) -> Iterator[tuple[str, int]]:
    """Start a dashboard, wait until it has indexed the run, and yield its address and its process id."""
    environment = os.environ | {"XDG_CACHE_HOME": str(run.parent / "cache")}
    command = [*COMMAND, "dashboard", str(run), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not (found := re.search(r"http://\S+", line := next(server.stderr or iter(()), ""))):
                sys.exit(line)
            while get(f"{found[0]}page/runs")[0]["index"]["progress"] < 1:
                time.sleep(1)
            yield found[0], server.pid
        finally:
            server.terminate()


def get(url: str) -> Any:
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def prepare(run: Path, steps: int) -> None:
    """Write and index a run, unless that has been done."""
    if not OutputFolder(run).record.exists():
        shutil.rmtree(run, ignore_errors=True)
        write_run(OutputFolder(run), steps)
    began = time.monotonic()
    with dashboard(run) as (_, pid):
        seconds = time.monotonic() - began
        print(f"{steps} steps: indexed after {seconds:.0f} s, in {peak_megabytes(pid):.0f} MB", file=sys.stderr)


def measure(browser: Browser, run: Path) -> dict[str, float]:
    """Open each view in a new tab, and from a page that is open. Each way gets a new server, with nothing cached."""
    results: dict[str, float] = {}
    for way, open_view in (("in a new tab", in_a_new_tab), ("by a click", by_a_click)):
        with dashboard(run) as (url, pid), browser.new_context() as context:
            key = get(f"{url}page/sample?id=train-7.0")["prompt_key"]
            page = context.new_page()
            results.setdefault("seconds for the first visit", load(page, url, VIEWS["the overview"][1]))
            for name, (address, sign) in VIEWS.items():
                page.evaluate("location.hash = 'settings'")
                page.wait_for_selector(".settings-view")
                results[f"seconds for {name}, {way}"] = open_view(page, f"{url}#{address.format(key=key)}", sign)
            results["the server's peak MB"] = max(peak_megabytes(pid), results.pop("the server's peak MB", 0))
    return results


def in_a_new_tab(page: Page, url: str, sign: str) -> float:
    with page.context.new_page() as tab:
        return load(tab, url, sign)


def by_a_click(page: Page, url: str, sign: str) -> float:
    began: float = page.evaluate("url => (location.href = url, performance.now() / 1000)", url)
    return shown_at(page, sign) - began


def load(page: Page, url: str, sign: str) -> float:
    page.goto(url, wait_until="commit")
    return shown_at(page, sign)


def shown_at(page: Page, sign: str) -> float:
    """Wait for an element, and return the seconds since the page began to load."""
    shown = page.wait_for_function("sign => document.querySelector(sign) && performance.now()", arg=sign)
    return float(shown.json_value()) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = {steps: Path(os.environ.get("BENCH_FOLDER", scratch), str(steps)) for steps in (STEPS, STEPS // 10)}
        for steps, run in runs.items():
            prepare(run, steps)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            rounds = [[measure(browser, run) for run in runs.values()] for _ in range(REPEATS)]
    for name in rounds[0][0]:
        long, short = zip(*([each[name] for each in both] for both in rounds), strict=True)
        row(f"The dashboard on {STEPS * GROUPS * GROUP_SIZE:,} samples, {name}", long, "a tenth of them", short)
