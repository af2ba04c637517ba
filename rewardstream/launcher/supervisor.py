"""Starts, restarts and stops the child processes of one command."""

import asyncio
import contextlib
import logging
import os
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from infra.errors import InputError, ReportedError, RunError
from infra.processes import describe_exit, kill_group, spawn
from infra.settings.config import Config
from rewardstream.launcher import readiness
from rewardstream.launcher.handover import CommandConfig, child_command, hand_over
from rewardstream.launcher.progress_bar import ProgressBar

log = logging.getLogger(__name__)

_GRACE_SECONDS = 6.0
_MAX_RESTARTS_IN_A_ROW = 3
_HEALTHY_SECONDS = 600.0


@dataclass(eq=False)
class ChildProgram:
    """A program that a supervisor keeps running. The object stays the same when the program is restarted."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    config: CommandConfig | None = None
    """The config to hand over, if the program is a `rewardstream` command."""
    restart: bool = False
    quiet: bool = False
    before_restart: Callable[[], Awaitable[None]] | None = None
    """What to wait for before each restart."""

    process: asyncio.subprocess.Process | None = None
    """The newest process."""
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the program first announces that it is ready."""
    was_ready: bool = False
    """Whether the newest process has announced that it is ready."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the program has exited with status 0 and will not be restarted."""
    recent_output: deque[str] = field(default_factory=lambda: deque(maxlen=20))
    """The last lines that a quiet program wrote."""
    error_lines: list[str] = field(default_factory=list)
    """The error that the program announced before it exited."""

    def signal(self, number: int) -> None:
        if self.process and self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self.process.send_signal(number)

    async def wait_for_exit(self) -> None:
        """Wait until the newest process has exited, with any status."""
        if self.process:
            await self.process.wait()


class Supervisor:
    """The owner of a set of child processes. Leaving its `async with` block stops all of them."""

    def __init__(self, show: Callable[[str], None]) -> None:
        """`show` is called with each line that a process writes."""
        self.show = show
        self._processes: list[asyncio.subprocess.Process] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._relays: list[asyncio.Task[None]] = []
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> "Supervisor":
        return self

    async def __aexit__(self, *_: object) -> None:
        """Send SIGTERM to the processes. After a grace period, kill them and everything that they started."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        living = [process for process in self._processes if process.returncode is None]
        descendants = []
        for process in living:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                descendants += psutil.Process(process.pid).children(recursive=True)
                process.terminate()
        if exits := [asyncio.create_task(process.wait()) for process in living]:
            await asyncio.wait(exits, timeout=_GRACE_SECONDS)
        for process in living:
            kill_group(process)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        if exits or self._relays:
            await asyncio.wait([*exits, *self._relays], timeout=1)

    async def failure(self) -> None:
        """Wait until a process or a watched task fails, and raise its error."""
        raise await asyncio.shield(self._failure)

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        config: CommandConfig | None = None,
        restart: bool = False,
        quiet: bool = False,
    ) -> ChildProgram:
        """Start a program in the background.

        With `restart`, the program is started again unless it exits with an error status. With `quiet`, its output is
        shown only if it fails.
        """
        child = ChildProgram(name, command, environment, config, restart, quiet)
        self.watch(self._keep_running(child))
        return child

    def start_role(
        self, role: str, config: Config, environment: Mapping[str, str], options: Sequence[str] = ()
    ) -> ChildProgram:
        """Start `rewardstream ROLE` with this config. Every role but the trainer is restarted if a signal ends it."""
        command = child_command([role, *options], config)
        return self.start(role, command, environment, config=CommandConfig(config), restart=role != "trainer")

    def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until the supervisor stops. If `work` raises an error, `failure` raises it too."""

        def record_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception) and not self._failure.done():
                self._failure.set_result(error)

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(record_failure)

    async def _keep_running(self, child: ChildProgram) -> None:
        loop = asyncio.get_running_loop()
        early_deaths = 0
        while True:
            began = loop.time()
            child.was_ready = False
            status = await self._run_once(child)
            # A worker that was ready may die any number of times. An entry that keeps killing it ends up in `dead`.
            was_healthy = child.was_ready or loop.time() - began > _HEALTHY_SECONDS
            early_deaths = 0 if was_healthy else early_deaths + 1
            if status == 0 and not child.restart:
                child.ended.set()
                return
            if status > 0 or not child.restart or early_deaths > _MAX_RESTARTS_IN_A_ROW:
                raise _exit_error(child, status)
            log.warning("a %s %s, and is started again", child.name, describe_exit(status))
            if child.before_restart:
                await child.before_restart()

    async def _run_once(self, child: ChildProgram) -> int:
        """Start one process, relay its output, and return its exit status."""
        loop = asyncio.get_running_loop()
        ready_in, ready_out = os.pipe()
        output_in, output_out = os.pipe()

        def on_ready() -> None:
            loop.remove_reader(ready_in)
            if os.read(ready_in, 1):
                child.was_ready = True
                child.ready.set()

        try:
            with hand_over(child.config) as config_descriptor:
                inherited = {readiness.VARIABLE: ready_out, **config_descriptor}
                variables = {name: str(descriptor) for name, descriptor in inherited.items()}
                process = await spawn(
                    child.command,
                    env={**child.environment, **variables, "PYTHONUNBUFFERED": "1"},
                    pass_fds=list(inherited.values()),
                    stdout=output_out,
                    stderr=output_out,
                )
        finally:
            os.close(ready_out)
            os.close(output_out)
        self._processes.append(process)
        child.process = process
        relay = asyncio.create_task(self._relay_output(output_in, child))
        self._relays.append(relay)
        loop.add_reader(ready_in, on_ready)
        try:
            status = await process.wait()
            await asyncio.wait([relay], timeout=1)
            return status
        finally:
            loop.remove_reader(ready_in)
            os.close(ready_in)

    async def _relay_output(self, descriptor: int, child: ChildProgram) -> None:
        """Show each line of a process. An announced error is kept instead, so that only the first failure is shown."""
        reader = asyncio.StreamReader(limit=2**20)
        pipe = os.fdopen(descriptor, "rb", buffering=0)
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        write = child.recent_output.append if child.quiet else self.show
        bar = ProgressBar(write)
        while not reader.at_eof():
            try:
                line = (await reader.readline()).decode(errors="replace")
            except ValueError:
                line = "(a line of more than 1 MiB)"
            if line.startswith(readiness.ERROR_MARK):
                child.error_lines.append(line.removeprefix(readiness.ERROR_MARK).rstrip("\n"))
            elif progress := readiness.parse_progress(line):
                bar.update(*progress)
            elif line:
                write(line.rstrip("\r\n"))
        bar.close()


def _exit_error(child: ChildProgram, status: int) -> ReportedError:
    """Return the error that the child announced, or else an error that says how the child ended."""
    ending = f"the {child.name} {describe_exit(status)}"
    if child.name == "trainer" and status < 0:
        ending += ". The same command resumes the run"
    message = "\n".join(child.error_lines or [ending, *child.recent_output])
    return InputError(message) if status == InputError.exit_status else RunError(message)
