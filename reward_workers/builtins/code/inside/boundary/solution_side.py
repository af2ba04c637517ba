"""The solution's process. It runs the solution, and then does what the tests ask of it."""

from __future__ import annotations

import errno
import io
import os
import sys

from infra.sandbox.inside.host import limit_file_size
from infra.sandbox.inside.untrusted import compile_source, new_module
from reward_workers.builtins.code.inside.boundary.console import connect_to
from reward_workers.builtins.code.inside.boundary.endpoint import BoundaryEnd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, BinaryIO, NoReturn


class _Printed(io.BytesIO):
    """The text that the solution has printed, and that the tests have not yet received."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._room = limit

    def write(self, content: Any) -> int:
        self._room -= len(content)
        if self._room < 0:
            raise OSError(errno.EFBIG, "it printed more than its limit")
        return super().write(content)

    def close(self) -> None:
        """Stay open, since a solution may wrap this in a stream of its own."""

    def take(self) -> str:
        text = self.getvalue().decode(errors="replace")
        self.seek(0)
        self.truncate()
        return text


def run_solution(source: str, prelude: dict[str, str]) -> ModuleType:
    """Run the source as the module `solution`, so that a block under `if __name__ == "__main__"` is left out."""
    code, module = compile_source(source, prelude), new_module("solution")
    sys.modules["__main__"] = module
    exec(code, vars(module))
    return module


class SolutionSide(BoundaryEnd):
    """The solution's end of the boundary."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        super().__init__(reader, writer, pickled=None)
        self._printed: list[_Printed] = []
        self._tests_folder: Any = None

    def perform(self, operation: str, *arguments: Any) -> Any:
        if self._tests_folder:
            os.chdir(self._tests_folder())
        return self._load(*arguments) if operation == "load" else super().perform(operation, *arguments)

    def take_printed(self) -> list[str]:
        return [each.take() if each.tell() else "" for each in self._printed]

    def give_up(self, error: BaseException) -> NoReturn:
        os._exit(1)

    def _load(
        self, source: str, prelude: tuple[tuple[str, str], ...], console: Any, watched: tuple[str, ...], limit: int
    ) -> ModuleType:
        limit_file_size(limit)
        self._printed = [_Printed(limit), _Printed(limit)]
        sys.stdout, sys.stderr = (io.TextIOWrapper(p, "utf-8", "replace", write_through=True) for p in self._printed)
        connect_to(console, watched)
        self._tests_folder = console.folder if "folder" in watched else None
        return run_solution(source, dict(prelude))
