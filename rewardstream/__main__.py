"""The entry point of the `rewardstream` command."""

import os
import signal
import sys

from rewardstream.shadowing import check_not_shadowed


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until a command has its own handler, there is nothing to clean up
    # `python -m` and PYTHONPATH=. put the working directory first, where a user's `trainer.py` would hide ours.
    here = [folder for folder in sys.path if os.path.abspath(folder) == os.getcwd()]
    sys.path[:] = [folder for folder in sys.path if folder not in here] + here
    try:
        check_not_shadowed("infra", "producers", "agent_workers", "reward_workers", "trainer")
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

    from rewardstream.cli import app

    app(prog_name="rewardstream")


if __name__ == "__main__":
    main()
