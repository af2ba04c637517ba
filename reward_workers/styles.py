"""Loading a reward, and telling from its parameters how it wants to be called."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infra import usercode
from infra.errors import InputError
from infra.messages.sample import Sample
from reward_workers.builtins import BUILTINS

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_BATCH_PARAMETERS = {"samples", "completions", "solution_strs"}
_STYLES = "`f(sample)` or verl's `f(data_source, solution_str, ground_truth, extra_info)`"


@dataclass(frozen=True)
class Reward:
    call: Callable[[Sample], Any]
    is_async: bool
    digest: str
    """Of the file that defines it."""


def load_reward(use: str, kwargs: Mapping[str, Any], search: Sequence[str] = ()) -> Reward:
    """`kwargs` go to each call of a function. A class is built with them once, and its instance is called."""
    if use not in BUILTINS and ":" not in use:
        raise InputError(f"{use!r} is not a built-in ({', '.join(BUILTINS)}), `file.py:name` or `package.module:name`")
    target = usercode.load(BUILTINS.get(use, use), search)
    source = getattr(sys.modules.get(getattr(target, "__module__", "")), "__file__", None)
    digest = hashlib.sha256(Path(source).read_bytes() if source else use.encode()).hexdigest()
    if inspect.isclass(target):
        try:
            target, kwargs = target(**kwargs), {}
        except Exception as error:
            raise InputError(f"cannot be built with its kwargs: {type(error).__name__}: {error}") from error
    if not callable(target):
        raise InputError(f"{use} is not a function: its type is {type(target).__name__}")
    is_async = any(map(inspect.iscoroutinefunction, (target, inspect.unwrap(target), type(target).__call__)))
    return Reward(_adapt(target, kwargs), is_async, digest)


def _adapt(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[[Sample], Any]:
    signature = inspect.signature(function)
    parameters = signature.parameters
    if _BATCH_PARAMETERS.intersection(parameters):
        raise InputError(f"it takes several samples in one call, which is not supported. Write {_STYLES}")
    if "solution_str" not in parameters:
        _check_call(signature, [None], kwargs)
        return lambda sample: function(sample, **kwargs)

    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = [name for name in _VERL if takes_any or name in parameters]
    _check_call(signature, [], {**dict.fromkeys(wanted), **kwargs})

    def call_like_verl(sample: Sample) -> Any:
        extra_info = sample.extra.get("extra_info")
        values = {
            "data_source": sample.data_source,
            "solution_str": sample.response,
            "ground_truth": sample.ground_truth,
            "extra_info": extra_info if isinstance(extra_info, dict) else sample.extra,
        }
        return function(**{name: values[name] for name in wanted} | dict(kwargs))

    return call_like_verl


def _check_call(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"it cannot be called: {error}. A reward is {_STYLES}, and gets further arguments from its `kwargs`"
        ) from error
