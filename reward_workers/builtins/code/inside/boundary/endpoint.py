"""One end of the boundary. It sends requests, and serves the other end's requests while it waits for a reply."""

from __future__ import annotations

import json
import operator
from _thread import RLock
from importlib import import_module

from reward_workers.builtins.code.inside.boundary.objects import ObjectTable
from reward_workers.builtins.code.inside.boundary.proxies import Proxies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, BinaryIO, NoReturn


def _special(target: Any, name: str, *arguments: Any) -> Any:
    if name == "__getitem__":  # A generic class has this without its type having it.
        return operator.getitem(target, *arguments)
    if name == "__iter__":  # An object with only `__getitem__` has this too.
        return iter(target)
    return getattr(type(target), name)(target, *arguments)


def _plain(target: Any) -> Any:
    """Return the contents of a container of an unusual class as a plain container, or None for another object."""
    kinds = import_module("collections.abc")
    for kind, plain in ((kinds.Mapping, dict), (kinds.Set, set), (kinds.Sequence, list)):
        if isinstance(target, kind):
            return plain(target)
    return None


OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda target, arguments, keywords: target(*arguments, **dict(keywords)),
    "method": lambda target, name, arguments, keywords: getattr(target, name)(*arguments, **dict(keywords)),
    "special": _special,
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "vars": lambda target: {name: value for name, value in vars(target).items() if not name.startswith("_")},
    "plain": _plain,
    "copy": lambda target: import_module("copy").copy(target),
    "deepcopy": lambda target: import_module("copy").deepcopy(target),
    "await": lambda coroutine: import_module("asyncio").run(coroutine),
}
"""What one process may ask the other to do. The first argument is an object of the process that is asked."""


class BoundaryEnd:
    """The part that the tests' end and the solution's end have in common."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, pickled: Callable[[Any], bytes | None] | None) -> None:
        self._reader, self._writer = reader, writer
        self.objects = ObjectTable(Proxies(self.request, self.run_special), pickled)
        self._lock = RLock()
        self._depth = 0
        self._decides_sharing = pickled is not None

    def request(self, operation: str, *arguments: Any) -> Any:
        """Have the other process do an operation. Return its result, or raise its exception."""
        with self._lock:
            self._depth += 1
            try:
                self.send("request", (operation, *arguments), self._decides_sharing and self._depth == 1)
                kind, body = self.serve_until_reply()
            finally:
                self._depth -= 1
        if kind == "raise":
            raise self.accepted_error(body, operation, arguments)
        return body

    def serve_until_reply(self) -> tuple[str, Any]:
        while True:
            kind, body = self._receive()
            if kind != "request":
                return kind, body
            try:
                reply = "return", self.perform(*body)
            except BaseException as error:
                reply = "raise", error
            self.send(*reply)

    def send(self, kind: str, body: Any, may_forget: bool = False) -> None:
        try:
            message = [kind, self.take_printed(), self.objects.encode_message(body, may_forget)]
            self._writer.write(json.dumps(message, check_circular=False).encode() + b"\n")
            self._writer.flush()
        except BaseException as error:
            self.give_up(error)

    def _receive(self) -> tuple[str, Any]:
        try:
            if not (line := self._reader.readline()):
                raise BrokenPipeError
            kind, printed, message = json.loads(line)
            self.show_printed(printed)
            return kind, self.objects.decode_message(message)
        except BaseException as error:
            self.give_up(error)

    def run_special(self, proxy: Any, name: str, *arguments: Any) -> Any:
        """Run a proxy's special method, such as `__len__`."""
        return self.request("special", proxy, name, *arguments)

    def perform(self, operation: str, *arguments: Any) -> Any:
        return OPERATIONS[operation](*arguments)

    def accepted_error(self, error: Any, operation: str, arguments: tuple[Any, ...]) -> BaseException:
        """Return the exception to raise, for one that the other process has raised."""
        return error  # type: ignore[no-any-return]

    def take_printed(self) -> list[str]:
        """Return what this process has written to standard output and standard error since its last message."""
        return []

    def show_printed(self, printed: list[str]) -> None:
        """Take what the other process has printed."""

    def give_up(self, error: BaseException) -> NoReturn:
        """End this process, because the boundary is broken. An exception would not do, since tests may catch it."""
        raise NotImplementedError
