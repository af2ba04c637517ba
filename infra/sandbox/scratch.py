"""Limits the sandbox's scratch folders under a bubblewrap before 0.7, which cannot give a tmpfs a size."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import psutil

from infra.sandbox.bubblewrap import SCRATCH_BYTES, SCRATCH_FOLDERS

_CHECK_SECONDS = 0.01


@contextlib.contextmanager
def watching_scratch(bubblewrap_pid: int, on_full: Callable[[], None]) -> Iterator[None]:
    """Call `on_full` from a thread if a scratch folder of a running sandbox grows past its size during the block."""
    [inside] = psutil.Process(bubblewrap_pid).children()
    ended = threading.Event()

    def watch(folders: list[int]) -> None:
        while not ended.wait(_CHECK_SECONDS):
            usages = map(os.fstatvfs, folders)
            if any((usage.f_blocks - usage.f_bfree) * usage.f_frsize > SCRATCH_BYTES for usage in usages):
                on_full()
                return

    with contextlib.ExitStack() as stack:
        folders = []
        for folder in SCRATCH_FOLDERS:
            folders.append(os.open(f"/proc/{inside.pid}/root{folder}", os.O_PATH))
            stack.callback(os.close, folders[-1])
        watcher = threading.Thread(target=watch, args=(folders,), daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(ended.set)
        yield
