"""Starting Python under bubblewrap, with resource limits, no network, and none of the user's files or variables."""

import contextlib
import importlib.util
import json
import marshal
import os
import pkgutil
import re
import secrets
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil

from infra.errors import InputError
from infra.processes import describe_exit
from infra.sandbox.bubblewrap import advice_for_host, bubblewrap_options, has_option
from infra.sandbox.inside.host import LENGTH_BYTES
from infra.sandbox.scratch import watching_scratch

UNSANDBOXED_ADVICE = "To run the model's code with your own permissions instead, set kwargs.sandbox: false"

_OWN_PACKAGE = "infra.sandbox.inside"
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
_NAMESPACE_ERROR = re.compile("bwrap: .*(namespace|not permitted|Permission denied)")
_START_SECONDS = 30
_MAX_MESSAGE_BYTES = 2**16


@dataclass(frozen=True)
class Limits:
    """The resource limits of one run in the sandbox."""

    seconds: float = 10.0
    memory_mb: int = 1024
    """The address space of each process."""
    processes: int = 16
    """The number of processes and threads."""
    output_kb: int = 1024
    """The size of what the code prints, and of each file that it writes."""


class SandboxError(Exception):
    """An error of the sandbox itself: it did not start. This says nothing about the code that it was to run."""


class SandboxEnded(Exception):
    """The process in the sandbox has ended, or has sent something unreadable."""


class SandboxProcess:
    """A connection to the process in a running sandbox.

    A deadline is a value of `time.monotonic`. Every method raises TimeoutError when it passes, or else SandboxEnded.
    """

    def __init__(self, connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        self._connection = connection
        self._process = process

    def send(self, message: Any, deadline: float) -> None:
        self.send_bytes(marshal.dumps(message), deadline)

    def send_bytes(self, content: bytes, deadline: float) -> None:
        with self._until(deadline):
            self._connection.sendall(len(content).to_bytes(LENGTH_BYTES) + content)

    def receive(self, deadline: float) -> Any:
        """Return the next message. It is JSON, which is safe to read whoever has written it."""
        try:
            return json.loads(self.receive_bytes(_MAX_MESSAGE_BYTES, deadline))
        except (ValueError, RecursionError):
            raise SandboxEnded("sent an unreadable message") from None

    def receive_bytes(self, limit: int, deadline: float) -> bytes:
        if (length := int.from_bytes(self._read(LENGTH_BYTES, deadline))) > limit:
            raise SandboxEnded("sent an unreadable message")
        return self._read(length, deadline)

    def _read(self, length: int, deadline: float) -> bytes:
        content = bytearray()
        while len(content) < length:
            with self._until(deadline):
                if not (piece := self._connection.recv(min(length - len(content), 2**20))):
                    raise ConnectionResetError
            content += piece
        return bytes(content)

    @contextlib.contextmanager
    def _until(self, deadline: float) -> Iterator[None]:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(min(seconds, threading.TIMEOUT_MAX))
        try:
            yield
        except ConnectionError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise SandboxEnded(describe_exit(self._process.wait(0.1))) from None
            raise SandboxEnded("closed its connection") from None


class Sandbox:
    """A starter of confined Python interpreters. Each interpreter is fresh, and has a sandbox of its own."""

    def __init__(self, limits: Limits, *, isolate: bool = True) -> None:
        """With `isolate=False`, the code runs without bubblewrap, and without the limit on processes."""
        if not isinstance(isolate, bool):
            raise ValueError("sandbox must be true or false")
        self.limits, self.isolate = limits, isolate
        self._packages = [folder for folder in site.getsitepackages() if os.path.isdir(folder)]
        bootstrap = (files(_OWN_PACKAGE) / "bootstrap.py").read_text(encoding="utf-8")
        self._command = [str(Path(sys.executable).resolve()), "-P", "-S", "-B", "-u", "-c", bootstrap]
        self._watches_scratch = False
        if isolate:
            if not (bwrap := shutil.which("bwrap")):
                problem = "it needs bubblewrap, and there is no `bwrap` on PATH. Install it"
                raise InputError(f"{problem}. {UNSANDBOXED_ADVICE}")
            if not has_option(bwrap, "--perms"):
                raise InputError(f"it needs bubblewrap 0.5 or later, and {bwrap} is older. {UNSANDBOXED_ADVICE}")
            self._watches_scratch = not has_option(bwrap, "--size")
            options = bubblewrap_options(self._packages, with_sizes=not self._watches_scratch)
            self._command = [bwrap, *options, "--", *self._command]

    @contextlib.contextmanager
    def start(self, entry: str, deadline: float = float("inf")) -> Iterator[SandboxProcess]:
        """Call `main(host)` of the module `entry` in a new sandbox, and wait until it has called `host.report_start`.

        Raises SandboxError if it does not. Under bubblewrap, all processes in the sandbox end with the block.
        """
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            errors = stack.enter_context(tempfile.TemporaryFile())
            ours, theirs = socket.socketpair()
            stack.enter_context(ours)
            with theirs, open(os.devnull, "rb") as nothing:
                process = subprocess.Popen(
                    [*self._command, str(theirs.fileno())],
                    stdin=nothing,
                    stdout=errors,
                    stderr=errors,
                    cwd=folder,
                    env=_ENVIRONMENT,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            stack.callback(_kill, process)
            started = SandboxProcess(ours, process)
            deadline = min(deadline, time.monotonic() + _START_SECONDS)
            try:
                started.send((_modules_for(entry), entry, self._packages, self._confinement()), deadline)
                started.receive(deadline)
            except (TimeoutError, SandboxEnded):
                printed = os.pread(errors.fileno(), 2**16, 0).decode(errors="replace").strip()[-300:]
                advice = f". {advice_for_host()}" if _NAMESPACE_ERROR.search(printed) else ""
                raise SandboxError(f"the sandbox did not start: {printed or 'no answer in time'}{advice}") from None
            if self._watches_scratch:
                try:
                    stack.enter_context(watching_scratch(process.pid, partial(_kill, process)))
                except (OSError, ValueError, psutil.Error) as error:
                    raise SandboxError(f"the sandbox's /tmp cannot be limited. Use bubblewrap 0.7: {error}") from error
            yield started

    def _confinement(self) -> dict[str, int]:
        return {
            "isolated": self.isolate,
            # The limit on processes counts per user, and root is exempt. So under root, each run is a new user.
            "user": 2**30 + secrets.randbelow(2**30) if self.isolate and os.geteuid() == 0 else 0,
            "processes": self.limits.processes + 1,  # One process is ours.
            "memory": self.limits.memory_mb * 2**20,
        }


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@cache
def _modules_for(entry: str) -> dict[str, bytes]:
    """Return the compiled modules of the entry's package and of ours, by name. A package has no code."""
    modules: dict[str, bytes] = {}
    for package in {_OWN_PACKAGE, entry.rpartition(".")[0]}:
        parts = package.split(".")
        modules |= {".".join(parts[: count + 1]): b"" for count in range(len(parts))}
        for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            spec: Any = importlib.util.find_spec(found.name)
            modules[found.name] = b"" if found.ispkg else marshal.dumps(spec.loader.get_code(found.name))
    return modules
