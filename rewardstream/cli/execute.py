"""What every command shares: loading its config, and handling its signals, errors and exit status."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from infra import descriptors
from infra.errors import INTERRUPTED, ReportedError
from infra.settings.config import Config
from infra.tasks import StopSignal, race
from infra.terminal import printable, start_logging
from rewardstream.launcher.handover import load_command_config
from rewardstream.launcher.readiness import announce_error, is_launched


def config_from(path: Path, overrides: Sequence[str] | None) -> Config:
    """Return the config for a command's arguments."""
    return load_command_config(path, overrides).config


async def unless_stopped(work: Awaitable[int | None], stop: StopSignal) -> int | None:
    """Return the exit status of `work`, or cancel it and return INTERRUPTED if `stop` is set first."""
    working = asyncio.ensure_future(work)
    await race(working, stop.wait())
    return INTERRUPTED if working.cancelled() else working.result()


def execute(
    name: str,
    command: Callable[[StopSignal], Awaitable[int | None]],
    run: Callable[..., Any] = asyncio.run,
    *,
    fail_on_signal: bool = False,
) -> NoReturn:
    """Run a command on an event loop, and exit with the status that it returns.

    The command gets an event that is set by Ctrl-C, SIGTERM and a closed terminal. `name` prefixes its log lines.
    With `fail_on_signal`, a command that has got a signal never exits with 0.
    """

    async def main() -> int | None:
        stop, signals = StopSignal(), []

        def on_signal(number: int) -> None:
            signals.append(number)
            stop.on_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
            if not under_nohup:
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        return await command(stop) or (INTERRUPTED if signals and fail_on_signal else 0)

    descriptors.raise_limit()
    start_logging(name, quiet=is_launched())
    try:
        status = run(main()) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except (ReportedError, OSError) as error:
        announce_error(str(error))
        status = error.exit_status if isinstance(error, ReportedError) else 1
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        status = 1
    sys.stderr.flush()
    # A normal exit would wait for the model's thread to end its step. Files are renamed into place, so none is torn.
    os._exit(status)
