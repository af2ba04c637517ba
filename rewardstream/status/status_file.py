"""Keeping a run's status in its output folder, so that whoever has the folder can see the stages without Redis."""

import asyncio
import contextlib
import json
import time
from typing import Any

from infra.errors import ReportedError
from infra.output import OutputFolder, atomically
from infra.settings.config import Config
from rewardstream.status.report import status_of, status_without_stages

_WRITE_SECONDS = 2.0
_LIFETIME_SECONDS = 30.0  # This allows for a busy trainer, a network file system, and clocks that differ a little.


async def keep_status_file(config: Config) -> None:
    """Write `status.json` every few seconds until cancelled, and then remove it. A fault here never stops the run."""
    output = OutputFolder(config.output)
    try:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            try:
                status = await status_of(config)
            except ReportedError as error:
                status = {"format": 1, **status_without_stages(config.run, str(error))}
            with contextlib.suppress(OSError):
                await asyncio.to_thread(_write, output, status)
    finally:
        with contextlib.suppress(OSError):
            output.status.unlink()


def read_status_file(output: OutputFolder) -> dict[str, Any] | None:
    """Return the status that the run's trainer has just written, or None if no trainer is at work."""
    try:
        if time.time() - output.status.stat().st_mtime < _LIFETIME_SECONDS:
            return dict(json.loads(output.status.read_bytes()))
    except (FileNotFoundError, ValueError):
        pass
    return None


def _write(output: OutputFolder, status: dict[str, Any]) -> None:
    if output.record.exists():
        with atomically(output.status, durable=False) as draft:
            draft.write_text(json.dumps(status) + "\n")
