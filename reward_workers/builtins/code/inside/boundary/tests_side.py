"""The tests' end of the boundary, with the rules that keep a solution from deciding its own verdict."""

from __future__ import annotations

import io
import sys
from types import BuiltinMethodType, MethodType, ModuleType, SimpleNamespace

from reward_workers.builtins.code.inside.boundary.console import Console
from reward_workers.builtins.code.inside.boundary.endpoint import BoundaryEnd
from reward_workers.builtins.code.inside.boundary.operators import Operators
from reward_workers.builtins.code.inside.boundary.plain_types import type_name
from reward_workers.builtins.code.inside.boundary.proxies import SPECIAL_ATTRIBUTES, SPECIAL_METHODS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any, BinaryIO, NoReturn

    from reward_workers.builtins.code.inside.boundary.operators import CheckingBlocks

_REFUSED_ATTRIBUTES = ("configure_mock",)  # This method of a mock follows any path of attributes.
_OF_NAMED_TUPLES = ("_asdict", "_fields", "_replace")
_ENDING_ERRORS = (StopIteration, StopAsyncIteration, SystemExit, KeyboardInterrupt, GeneratorExit)
_SKIPS = {"Skipped", "SkipTest", "XFailed"}  # The solution can keep one that it has seen, and raise it in a later test.


class TestsSide(BoundaryEnd):
    """The tests' end of the boundary."""

    def __init__(
        self,
        reader: BinaryIO,
        writer: BinaryIO,
        words: Collection[str],
        checking_blocks: CheckingBlocks,
        on_break: Callable[[BaseException], NoReturn],
    ) -> None:
        """`words` are the names that the tests mention. `on_break` must end the process."""
        super().__init__(reader, writer, _pickled)
        self._words, self._on_break = words, on_break
        self._operators = Operators(super().request, checking_blocks)

    def run_special(self, proxy: Any, name: str, *arguments: Any) -> Any:
        return self._operators.run(proxy, name, *arguments)

    def request(self, operation: str, *arguments: Any) -> Any:
        self._operators.forget_lengths()
        return super().request(operation, *arguments)

    def perform(self, operation: str, *arguments: Any) -> Any:
        """Do what the solution asks, if it is an ordinary use of an object that the tests have handed over."""
        target = arguments[0]
        if not self.objects.is_lent(target) or isinstance(target, ModuleType):
            raise TypeError("the solution may use only the objects that the tests have given to it")
        if isinstance(target, type) and (target.__module__ != "__main__" or operation in ("setattr", "delattr")):
            raise AttributeError(f"the solution may not use the class {target.__name__} in this way")
        if operation in ("method", "special", "getattr", "setattr", "delattr"):
            _check_attribute(operation, target, arguments[1])
        if operation == "setattr" and callable(arguments[2]) and self.objects.is_copied(arguments[2]):
            raise TypeError("the solution may not store a library's function in an object of the tests")
        return super().perform(operation, *arguments)

    def accepted_error(self, error: Any, operation: str, arguments: tuple[Any, ...]) -> BaseException:
        """Replace an exception that would end a loop or the whole program, unless the tests expect it."""
        if not issubclass(type(error), BaseException):
            self.give_up(TypeError("it raised something that is not an exception"))
        # The solution names its own classes, so only a built-in class's name shows what the tests expect.
        unexpected = [cls for cls in _ENDING_ERRORS if isinstance(error, cls) and cls.__name__ not in self._words]
        is_next = operation == "special" and arguments[1] == "__next__"
        is_skip = any(cls.__name__ in _SKIPS for cls in type(error).__mro__)
        if not is_skip and (not unexpected or (is_next and unexpected == [StopIteration])):
            return error  # type: ignore[no-any-return]
        return type(type(error).__name__, (RuntimeError,), {})(*error.args)  # type: ignore[no-any-return]

    def show_printed(self, printed: list[str]) -> None:
        for stream, text in zip((sys.stdout, sys.stderr), printed, strict=False):
            if text:
                stream.write(text)

    def give_up(self, error: BaseException) -> NoReturn:
        self._on_break(error)


def _check_attribute(operation: str, target: Any, name: Any) -> None:
    """Raise AttributeError for a private attribute, such as a callback's `__globals__`, or for replacing a method."""
    if type(name) is not str:
        raise TypeError("an attribute's name must be a string")
    if operation == "special":
        is_allowed = name in SPECIAL_METHODS
    elif operation in ("setattr", "delattr"):
        is_allowed = not name.startswith("_") and not callable(getattr(type(target), name, None))
    else:
        is_public = not (name.startswith("_") or name in _REFUSED_ATTRIBUTES)
        is_allowed = is_public or name in SPECIAL_ATTRIBUTES or name in _OF_NAMED_TUPLES
    if not is_allowed:
        raise AttributeError(f"the solution may not use {name!r} of an object of the tests")


def _pickled(value: Any) -> bytes | None:
    """Return the pickle of a library's object or function, or None for an object that must stay with the tests.

    A proxy for something like `open` or a data frame would let the solution run any code in the tests' process.
    """
    cls = type(value)
    if isinstance(value, type) and "numpy.generic" not in map(type_name, value.__mro__):
        return None  # A class is needed for the proxies of its instances, unless they are plain numbers.
    if isinstance(value, MethodType | BuiltinMethodType) and not isinstance(value.__self__, ModuleType | None):
        return None
    is_ours = "__main__" in (cls.__module__, getattr(value, "__module__", None)) or cls in (Console, object)
    is_mock = type_name(cls).startswith("unittest.mock.")
    if is_ours or is_mock or hasattr(cls, "__next__") or isinstance(value, io.IOBase | SimpleNamespace | BaseException):
        return None
    import pickle

    try:
        content = pickle.dumps(value)
    except Exception:
        return None
    return None if b"__main__" in content else content  # Only this process has the tests' classes and functions.
