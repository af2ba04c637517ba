"""How a child process tells its supervisor how far it has come, that it is ready, or why it is about to exit."""

import os
import re
import sys

from infra.terminal import printable

VARIABLE = "_REWARDSTREAM_READY_FD"
ERROR_MARK = "\x1e"  # It sets the lines of an error apart from whatever a reward prints.
PROGRESS_MARK = "\x1d"

_descriptor = os.environ.pop(VARIABLE, None)  # This process's own children must not see it.


def is_launched() -> bool:
    """Return whether a supervisor has started this process."""
    return _descriptor is not None


def announce_ready() -> None:
    """Tell the supervisor, if there is one, by writing a byte to an inherited pipe."""
    if _descriptor is not None:
        os.write(int(_descriptor), b"1")


def announce_progress(work: str, share: float) -> None:
    """Tell the supervisor what share of some long work is done. A process's own output is never a terminal."""
    print(f"{PROGRESS_MARK}{share:.4f} {' '.join(work.splitlines())}", file=sys.stderr)


def parse_progress(line: str) -> tuple[str, float] | None:
    """Return the work and the share in a line of `announce_progress`, or None for any other line."""
    found = re.fullmatch(rf"{PROGRESS_MARK}([01]\.\d+) (.*)\n", line)
    return (found[2], float(found[1])) if found else None


def announce_error(message: str) -> None:
    """Write an error to standard error, marked for the supervisor if there is one."""
    if is_launched():
        print("".join(f"{ERROR_MARK}{line}\n" for line in printable(message).split("\n")), end="", file=sys.stderr)
    else:
        print(f"error: {printable(message)}", file=sys.stderr)
