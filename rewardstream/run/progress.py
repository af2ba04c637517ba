"""What `rewardstream run` shows while it works, and when it is done."""

import asyncio
import json
import statistics
from collections import deque
from datetime import timedelta
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from infra.archive_values import with_large_values
from infra.messages.sample import as_chat, text_of
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.keys import AGENTS, TRAINER, pool_group
from infra.terminal import printable
from rewardstream.launcher.console import console, show
from trainer.reporting.metrics import describe
from trainer.reporting.metrics_file import read_metrics

_REFRESH_SECONDS = 0.5
_ANSWERS_SHOWN = 5


class ProgressDisplay:
    """The progress of a run on standard error: each new line of `metrics.jsonl`, and in a terminal a progress bar."""

    def __init__(self, config: Config, broker: Broker) -> None:
        self._output = OutputFolder(config.output)
        self._steps = config.trainer.steps
        self._broker = broker
        self._pools = [pool for pool in config.pools if not pool.shadow]
        earlier, self._offset = read_metrics(self._output)
        self._step = max((line["step"] for line in earlier), default=0)
        self._step_seconds: deque[float] = deque(maxlen=10)
        self._status = "loading the model"

    async def follow(self) -> None:
        """Keep the display up to date until this is cancelled."""
        columns = SpinnerColumn(), TextColumn("step {task.completed}/{task.total}"), BarColumn(16), "{task.description}"
        with Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal, auto_refresh=False
        ) as bar:
            task = bar.add_task("", total=self._steps)
            while True:
                await self.catch_up()
                bar.update(task, completed=self._step, description=self._status, refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)

    async def catch_up(self) -> None:
        """Show the metrics that were written since the last call."""
        keys = self._broker.keys
        scoring = [await self._broker.backlog(keys.trajectories, pool_group(pool)) for pool in self._pools]
        backlogs = [
            await self._broker.backlog(keys.prompts, AGENTS),
            max(scoring),
            await self._broker.backlog(keys.scores, TRAINER),
        ]
        lines, self._offset = read_metrics(self._output, self._offset)
        for line in lines:
            self._step = line["step"]
            if "time/step" in line:
                self._step_seconds.append(line["time/step"])
                show(f"{describe(line)} | {self._queues_and_time_left(backlogs)}")
            else:
                show(describe(line))
        if any(backlogs) or self._step_seconds:
            self._status = self._queues_and_time_left(backlogs)

    def _queues_and_time_left(self, backlogs: list[int]) -> str:
        queued = "queued: {} prompts, {} to score, {} to train".format(*backlogs)
        if not self._step_seconds:
            return queued
        left = timedelta(seconds=round(statistics.mean(self._step_seconds) * (self._steps - self._step)))
        return f"{queued} | {left} left"


def print_answers(output: OutputFolder) -> None:
    """Print the first few held-out prompts, with the answers of the first evaluation and of the last."""
    evaluations = sorted(output.evaluations.glob("[0-9]*.jsonl"))
    if len(evaluations) < 2:
        return
    first, last = _first_rows(evaluations[0]), _first_rows(evaluations[-1])
    for before, after in ((first[number], last[number]) for number in first if number in last):
        asked = [text_of(message) for message in as_chat(after["prompt"]) if message["role"] == "user"]
        print(f"\n{_shorten(asked[-1] if asked else '')}")
        for name, row in (("before", before), ("after", after)):
            reward = row["score"]["status"] if row["score"]["reward"] is None else f"reward {row['score']['reward']:g}"
            print(f"  {name + ':':7} {_shorten(row['response'])}  ({reward})")
    print(flush=True)


def _first_rows(path: Path) -> dict[str, dict[str, Any]]:
    """Return a sample of each of an evaluation's first groups, by the prompt's number. Failed rollouts leave gaps."""
    with path.open(encoding="utf-8") as file:
        groups = groupby(map(json.loads, file), lambda row: row["group"].rpartition("-")[2])
        return {number: with_large_values(next(rows), path.parent) for number, rows in islice(groups, _ANSWERS_SHOWN)}


def _shorten(text: str) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= 200 else f"{line[:130]} … {line[-65:]}")
