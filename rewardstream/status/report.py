"""Reports a run's snapshot and diagnosis, as JSON or for a terminal."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from infra.coordination.heartbeat import PRODUCING
from infra.errors import InputError, RunError
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.terminal import printable
from rewardstream.launcher.redis_server import find_redis
from rewardstream.status.diagnosis import diagnose
from rewardstream.status.shortage import find_shortage
from rewardstream.status.snapshot import Snapshot, take_snapshot
from trainer.reporting.metrics_file import read_metrics

_PATIENCE_SECONDS = 5.0
_WATCH_SECONDS = 2.0


async def status_of(config: Config) -> dict[str, Any]:
    """Return the object that `status --json` prints.

    Raises RunError if Redis does not answer. If the run's embedded Redis has stopped, the output folder is read
    instead.
    """
    shortage = None
    try:
        url = find_redis(config)
    except InputError:
        snapshot = await asyncio.to_thread(_snapshot_from_folder, config)
    else:
        async with Broker(url, config.run) as broker:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    shortage = await find_shortage(config, broker)
                    snapshot = await take_snapshot(config, broker)
            except TimeoutError:
                if shortage:
                    raise RunError(f"work is paused: {shortage.text}") from None
                cause = f": {broker.outage}" if broker.outage else ""
                raise RunError(f"work is paused, since Redis at {broker.address} does not answer{cause}") from None
    values = asdict(snapshot)
    values["shortage"] = shortage and {"of": shortage.of, "needed_bytes": shortage.needed_bytes}
    for stage, shown in zip(snapshot.stages, values["stages"], strict=True):
        shown["title"] = stage.title
    diagnosis = diagnose(snapshot, config, shortage)
    bottleneck = {"stage": diagnosis.stage, "pool": diagnosis.pool, "workers": diagnosis.workers}
    return {"format": 1, **values, "verdict": diagnosis.text, "bottleneck": bottleneck if diagnosis.stage else None}


async def show_status(config: Config, *, as_json: bool, watch: bool) -> None:
    """Print the status once, or with `watch` every few seconds."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 100)
    statuses = _statuses(config, watch=watch)
    if as_json:
        async for status in statuses:
            print(json.dumps(status), flush=True)
    elif watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            async for status in statuses:
                live.update(_render(status), refresh=True)
    else:
        async for status in statuses:
            console.print(_render(status), soft_wrap=True)


async def _statuses(config: Config, *, watch: bool) -> AsyncIterator[dict[str, Any]]:
    """Yield the status once, or with `watch` for ever. While watching, an outage is a status and not an error."""
    if not watch:
        yield await status_of(config)
        return
    while True:
        try:
            status = await status_of(config)
        except RunError as error:
            status = {"format": 1, **status_without_stages(config.run, str(error))}
        yield status
        await asyncio.sleep(_WATCH_SECONDS)


def status_without_stages(run: str, verdict: str) -> dict[str, Any]:
    """Return the status of a run whose Redis cannot be asked."""
    return {"run": run, "stages": [], "verdict": verdict, "bottleneck": None}


def _snapshot_from_folder(config: Config) -> Snapshot:
    output = OutputFolder(config.output)
    trainer = config.settings.trainer
    step = max((line["step"] for line in read_metrics(output)[0]), default=None)
    is_done = trainer is not None and (step or 0) >= trainer.steps and output.final.exists()
    return Snapshot(
        run=config.run, step=step, steps=trainer.steps if trainer else None, phase="done" if is_done else "stopped"
    )


def _render(status: dict[str, Any]) -> Group:
    place = (
        f", step {status['step']} of {status['steps']}" if status.get("step") is not None and status["steps"] else ""
    )
    table = Table("stage", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("workers", "backlog", "oldest", "samples/s", "capacity", "latency", "failed"):
        table.add_column(heading, justify="right")
    notes = [f"{status['dead']} dead entries: `rewardstream dead list` shows them."] if status.get("dead") else []
    for stage in status["stages"]:
        title = f"{stage['title']}, shadow" if stage["shadow"] else stage["title"]
        measurements = [] if stage["name"] == PRODUCING else _measurements(stage)
        table.add_row(Text(title), str(len(stage["workers"])), *measurements)
        if stage["outdated"]:
            notes.append(f"These run an old version of the rewards of {stage['title']}: {', '.join(stage['outdated'])}")
    verdict = status["verdict"][0].upper() + status["verdict"][1:] + "."
    lines = [Text(printable(note), "yellow") for note in notes] + [Text(printable(verdict), "bold")]
    return Group(Text(f"Run {status['run']}{place}"), *([table] if status["stages"] else []), *lines)


def _measurements(stage: dict[str, Any]) -> list[str]:
    return [
        str(stage["backlog"]),
        _seconds(stage["oldest_seconds"]),
        _number(stage["rate"]),
        _number(stage["capacity"]),
        _seconds(stage["latency_seconds"]),
        str(stage["failed"]),
    ]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value * 1000:.0f} ms" if value < 1 else f"{_number(value)} s"
