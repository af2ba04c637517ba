"""Reading a row's tests, in our own forms and in the layouts of public data sets."""

import ast
import base64
import io
import json
import pickle
import zlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from infra.messages.sample import Sample, as_chat, text_of
from reward_workers.builtins.code.extraction import python_blocks

_CODE_CONTESTS_COLUMNS = ("public_tests", "private_tests", "generated_tests")
_LIVE_CODE_BENCH_COLUMNS = ("public_test_cases", "private_test_cases")
_MBPP_COLUMNS = ("test_imports", "test_setup_code")
_MAX_UNPACKED_BYTES = 256 * 2**20
_FORMS = 'a test program, a list of its lines, or {"inputs": […], "outputs": […]} with or without "fn_name"'


@dataclass(frozen=True)
class Cases:
    """Pairs of an input and its right output."""

    inputs: list[Any]
    """Texts for standard input, or with a `function`, lists of arguments."""
    outputs: list[Any]
    function: str = ""


@dataclass(frozen=True)
class ProgramTests:
    """A test program."""

    source: str
    entry_point: str = ""
    """The function that is given to the program's `check`, as in HumanEval."""
    starter: str = ""
    """The prompt's code, which ends in the signature and the docstring of the `entry_point`."""


def read_tests(sample: Sample) -> Cases | ProgramTests:
    """Return a sample's tests. Raises ValueError if they have no known form."""
    match tests := _from_json(sample.ground_truth):
        case str():
            return _program(tests, sample)
        case {"inputs": list(inputs), "outputs": list(outputs)}:
            return _cases(inputs, outputs, tests.get("fn_name"))
        case {"input": list(), "output": list()}:
            parts = [tests, *filter(None, (_from_json(sample.extra.get(name)) for name in _CODE_CONTESTS_COLUMNS))]
            inputs, outputs = ([each for part in parts for each in part[key]] for key in ("input", "output"))
            return _cases(inputs, outputs, None)
        case [str(), *_] if all(isinstance(line, str) for line in tests):
            return _program("\n".join(tests), sample)
        case list():
            return _live_code_bench(tests, sample.extra)
    raise ValueError(f"the ground truth must be {_FORMS}")


def _from_json(value: Any) -> Any:
    """Parse text that is a JSON object or array, and return any other value unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return _parse_json(value)
    except ValueError as error:
        if value.lstrip().startswith("{"):
            raise ValueError(f"the tests are not valid JSON: {error}") from None
        return value


def _parse_json(text: str) -> Any:
    """Parse JSON whose numbers may have more digits than `int` reads."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))


def _cases(inputs: list[Any], outputs: list[Any], function: Any) -> Cases:
    if len(inputs) != len(outputs):
        raise ValueError(f"the tests have {len(inputs)} inputs, but {len(outputs)} outputs")
    if not inputs:
        raise ValueError("the tests have no inputs, so they check nothing")
    if not function:
        return Cases([_as_text(each) for each in inputs], [_as_text(each) for each in outputs])
    if not isinstance(function, str):
        raise ValueError(f"the function's name must be text, not {function!r:.60}")
    if all(isinstance(each, list) for each in inputs):
        return Cases(inputs, outputs, function)
    try:  # LiveCodeBench writes each argument as a line of JSON.
        arguments = [[_parse_json(line) for line in each.split("\n") if line.strip()] for each in inputs]
        return Cases(arguments, [_parse_json(each) if isinstance(each, str) else each for each in outputs], function)
    except (ValueError, AttributeError):
        raise ValueError("with a function's name, each input must be a list of arguments, or lines of JSON") from None


def _as_text(value: Any) -> str:
    """Return an input or an output as text. APPS and TACO give some as lists of lines."""
    if isinstance(value, list):
        return "\n".join(" ".join(map(str, line)) if isinstance(line, list) else str(line) for line in value)
    if not isinstance(value, str | int | float):
        raise ValueError(f"without a function's name, inputs and outputs must be text, not {value!r:.60}")
    return str(value)


def _live_code_bench(given: list[Any], extra: dict[str, Any]) -> Cases:
    tests = [*given, *(test for name in _LIVE_CODE_BENCH_COLUMNS for test in _unpacked(extra.get(name)))]
    if not all(isinstance(test, dict) and {"input", "output"} <= test.keys() for test in tests):
        raise ValueError(f"the ground truth must be {_FORMS}")
    function = None
    if any(test.get("testtype") == "functional" for test in tests):
        metadata = _from_json(extra.get("metadata")) or tests[0].get("metadata")
        if not (function := isinstance(metadata, dict) and metadata.get("func_name")):
            raise ValueError("the tests call a function, but the column `metadata` has no `func_name`")
    return _cases([test["input"] for test in tests], [test["output"] for test in tests], function)


class _TextUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and so runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"they name {module}.{name}, and may hold only text")


def _unpacked(column: Any) -> list[Any]:
    """Return LiveCodeBench's tests, which are JSON that may have been pickled, compressed and written in base 64."""
    if not isinstance(tests := _from_json(column) or [], str):
        return list(tests)
    try:
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(base64.b64decode(tests), _MAX_UNPACKED_BYTES)
        if unpacker.unconsumed_tail:
            raise ValueError(f"they are larger than {_MAX_UNPACKED_BYTES // 2**20} MiB")
        return list(json.loads(_TextUnpickler(io.BytesIO(content)).load()))
    except (ValueError, TypeError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise ValueError(f"the compressed tests cannot be read: {error}") from None


def _program(source: str, sample: Sample) -> ProgramTests:
    setup = [_as_text(_from_json(value)) for name in _MBPP_COLUMNS if (value := sample.extra.get(name))]
    entry_point = sample.extra.get("entry_point")
    entry_point = entry_point.strip() if isinstance(entry_point, str) else ""
    starter, helpers = _starter(sample, entry_point) if entry_point else ("", [])
    return ProgramTests("\n".join([*helpers, *setup, source]), entry_point, starter)


def _starter(sample: Sample, entry_point: str) -> tuple[str, list[str]]:
    """Return the prompt's code if it ends in the entry point, and its other statements, which the tests may need."""
    text = next((text_of(message) for message in reversed(as_chat(sample.prompt)) if message["role"] == "user"), "")
    for code in (text, *python_blocks(text)):
        try:
            statements = ast.parse(code).body
        except (SyntaxError, ValueError):
            continue
        if statements and isinstance(last := statements[-1], ast.FunctionDef) and last.name == entry_point:
            return code, [ast.unparse(statement) for statement in statements[:-1]]
    return "", []
