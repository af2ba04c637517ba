"""Where a step's time goes."""

import contextlib
import time
from collections.abc import Iterator


class Times:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._parts = dict.fromkeys(("wait", "journal", "update", "publish", "checkpoint"), 0.0)

    @contextlib.contextmanager
    def of(self, part: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._parts[part] += time.monotonic() - began

    def line(self) -> dict[str, float]:
        return {"time/step": time.monotonic() - self._began} | {f"time/{k}": v for k, v in self._parts.items()}
