"""Running Python under bubblewrap: no network, none of the user's files or variables, and limits."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from infra.errors import InputError
from infra.processes import describe_exit

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
_SCRATCH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Limits:
    seconds: float = 10.0
    memory_mb: int = 1024
    """Of address space, for each process."""
    processes: int = 16
    """Threads count too."""
    output_kb: int = 1024
    """For what it prints, and for each file that it writes."""


class Outcome(NamedTuple):
    passed: bool
    reason: str
    printed: str = ""


class SandboxError(Exception):
    """The sandbox did not start, which says nothing about the code."""


class Sandbox:
    def __init__(self, limits: Limits, *, isolate: bool = True) -> None:
        """Raises InputError unless a trivial program passes in it."""
        self._limits, self._isolate = limits, isolate
        self._packages = [folder for folder in site.getsitepackages() if os.path.isdir(folder)]
        harness = (files("infra.sandbox") / "harness.py").read_text(encoding="utf-8")
        self._command = [str(Path(sys.executable).resolve()), "-P", "-S", "-B", "-u", "-c", harness]
        advice = "To run the model's code with your own permissions instead, set kwargs.sandbox: false"
        if isolate:
            if not (bwrap := shutil.which("bwrap")):
                raise InputError(f"it needs bubblewrap, and there is no `bwrap` on PATH. Install it. {advice}")
            self._command = [bwrap, *self._walls(), "--", *self._command]
        try:
            outcome = self.run("", "", seconds=30)
        except SandboxError as error:
            raise InputError(f"{error}. {advice}") from error
        if not outcome.passed:
            raise InputError(f"its limits are too low for an empty program ({outcome.reason})")

    def run(self, solution: str, tests: str, seconds: float | None = None) -> Outcome:
        """Run the solution and then the tests, in one namespace."""
        return self._run("solution", solution, tests, seconds)

    def run_program(self, program: str) -> Outcome:
        """It passes by ending without an error."""
        return self._run("__main__", program, "", None)

    def _run(self, name: str, solution: str, tests: str, seconds: float | None) -> Outcome:
        limits, secret, seconds = self._limits, secrets.token_hex(16), seconds or self._limits.seconds
        with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as report:
            content = {
                "name": name,
                "solution": solution,
                "tests": tests,
                "secret": secret,
                "report": report.fileno(),
                "packages": self._packages,
                # Root is exempt from the limit on processes, which is counted for each user: so each run is a new one.
                "user": 2**30 + secrets.randbelow(2**30) if self._isolate and os.geteuid() == 0 else 0,
                "processes": limits.processes if self._isolate else 0,
                "memory": limits.memory_mb * 2**20,
                "output": limits.output_kb * 2**10,
            }
            job.write(json.dumps(content).encode())
            job.seek(0)
            status = self._wait(job.fileno(), output.fileno(), report.fileno(), seconds)
            verdict = os.pread(report.fileno(), 1000, 0).decode(errors="replace")
            printed = os.pread(output.fileno(), limits.output_kb * 2**10, 0).decode(errors="replace")
            if os.pread(job.fileno(), 1, 0) == b"{":
                raise SandboxError(f"the sandbox did not start: {printed[:300].strip() or 'no answer in time'}")
        if status is None:
            return Outcome(False, f"time: it ran for more than {seconds:g} s", printed)
        if verdict.startswith(secret):
            return Outcome(True, "passed", printed)
        return Outcome(False, verdict or f"exit: it {describe_exit(status)} before its end", printed)

    def _wait(self, job: int, output: int, report: int, seconds: float) -> int | None:
        """The exit status, or None at the time limit. Under bubblewrap, all that it started ends with it."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            options = {"stdin": job, "stdout": output, "stderr": output, "cwd": folder, "env": _ENVIRONMENT}
            process = subprocess.Popen(self._command, pass_fds=[report], start_new_session=True, **options)  # type: ignore[call-overload]
            try:
                return int(process.wait(seconds))
            except subprocess.TimeoutExpired:
                return None
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _walls(self) -> list[str]:
        walls = [
            "--die-with-parent",
            "--new-session",
            "--unshare-net",
            "--unshare-pid",
            "--unshare-ipc",
            "--unshare-uts",
        ]
        if os.geteuid() == 0:
            walls += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            walls += ["--unshare-user"]
        walls += ["--proc", "/proc", "--dev", "/dev"]
        for scratch in ("/tmp", "/dev/shm"):
            walls += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", scratch]
        python = [Path(sys.executable).resolve(), Path(sys.base_prefix, sys.platlibdir)]
        for path in (*map(Path, _SYSTEM), *python, *map(Path, self._packages)):
            if not any(path.is_relative_to(folder) and path != Path(folder) for folder in _SYSTEM):
                walls += [word for parent in reversed(path.parents[:-1]) for word in ("--dir", str(parent))]
                walls += ["--ro-bind-try", str(path), str(path)]
        return [*walls, "--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/tmp"]
