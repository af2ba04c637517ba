"""The progress of a child process's long work, as its supervisor shows it."""

import io
import os
import sys

import pytest
from rich.console import Console

from rewardstream.launcher import progress_bar
from rewardstream.launcher.supervisor import Supervisor

CHILD = """
from rewardstream.launcher.readiness import announce_progress
for share in (0.25, 0.5, 1):
    announce_progress("reading [b]\\x1b[2J.jsonl", share)
print("ready")
"""


@pytest.mark.parametrize("is_terminal", [False, True])
async def test_progress_is_a_bar_in_a_terminal_and_otherwise_a_line_now_and_then(monkeypatch, is_terminal):
    screen, lines = io.StringIO(), []
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress_bar, "console", Console(file=screen, force_terminal=is_terminal, width=100))
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0)
    async with Supervisor(lines.append) as supervisor:
        await supervisor.start("producer", [sys.executable, "-c", CHILD], os.environ).ended.wait()
    if is_terminal:
        assert lines == ["ready"] and all(part in screen.getvalue() for part in ("reading [b]", "━", "25%"))
        assert "\x1b[2J" not in screen.getvalue()
    else:
        assert lines == ["reading [b]\x1b[2J.jsonl: 25%", "ready"] and not screen.getvalue()
