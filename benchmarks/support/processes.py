"""Running ours and the peers, and measuring their memory."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import psutil

COMMAND = [sys.executable, "-P", "-m", "rewardstream"]


class Finished(NamedTuple):
    """The measurements and the output of a command that has ended."""

    seconds: float
    peak_memory: float
    output: str


def watched(command: Sequence[Any], every: float, variables: Mapping[str, str] | None = None) -> Finished:
    """Runs the command, and reads its memory every `every` seconds."""
    began, peak = time.monotonic(), 0.0
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | dict(variables or {})) as process:
            while process.poll() is None:
                peak = max(peak, memory_of([process.pid]))
                time.sleep(every)
        log.seek(0)
        finished = Finished(time.monotonic() - began, peak, log.read())
    if process.returncode:
        sys.exit(finished.output)
    return finished


def result_in(output: str) -> Any:
    """Returns the last result that a script in `peers/` has printed."""
    return json.loads(output.rpartition("RESULT")[2].splitlines()[0])


def peer_command(variable: str) -> list[str]:
    if not (command := shlex.split(os.environ.get(variable, ""))):
        print(f"{variable} is not set, so that peer is left out.", file=sys.stderr)
    return command


def memory_of(pids: Iterable[int]) -> float:
    """Returns the MB that the processes and their descendants use. A shared page counts once. This needs Linux."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for member in ((process := psutil.Process(pid)), *process.children(recursive=True)):
                total += member.memory_full_info().pss
    return total / 1e6
