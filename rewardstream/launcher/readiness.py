"""What a role tells the launcher: that it is ready, by a byte on a pipe that it inherits, or why it gives up."""

import os
import sys

from infra.terminal import printable

VARIABLE = "_REWARDSTREAM_READY_FD"
ERROR_MARK = "\x1e"  # tells a role's last words from whatever a reward prints

_descriptor = os.environ.pop(VARIABLE, None)  # not for this process's own children


def is_launched() -> bool:
    return _descriptor is not None


def announce_ready() -> None:
    if _descriptor is not None:
        os.write(int(_descriptor), b"1")


def announce_error(message: str) -> None:
    if is_launched():
        print("".join(f"{ERROR_MARK}{line}\n" for line in printable(message).split("\n")), end="", file=sys.stderr)
    else:
        print(f"error: {printable(message)}", file=sys.stderr)
