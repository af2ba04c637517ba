"""What one reward made of one sample. A failure is never a number."""

import math
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from infra.errors import Unavailable
from infra.messages.values import MAX_DEPTH, TOO_DEEP, pack
from infra.usercode import describe

_MAX_METRICS_BYTES = 2**20
_MAX_ERROR_CHARACTERS = 1000
_MAX_TRACEBACK_CHARACTERS = 8000


class Result(NamedTuple):
    """With an `error`, the reward failed. With neither that nor a `value`, it does not apply to the sample."""

    value: float | None = None
    metrics: Mapping[str, Any] = {}
    error: str | None = None
    traceback: str | None = None
    retry_after: float | None = None
    """With this, the `error` is an outage, and the call is to be made again."""

    @classmethod
    def timed_out(cls, seconds: float) -> "Result":
        return cls(error=f"timed out after {seconds:g} s")


def from_return(returned: Any, logged: Mapping[str, Any] | None = None) -> Result:
    """A reward returns a number, None, or a mapping with `score` and further metrics."""
    if isinstance(returned, Result):
        return returned
    metrics = dict(logged or {})
    if isinstance(returned, Mapping):
        if "score" not in returned:
            return Result(error=f"returned a mapping without the key 'score': it has {list(returned)!r:.200}")
        metrics |= returned
        returned = metrics.pop("score")
    if metrics and len(pack(metrics := _plain(metrics, 0))) > _MAX_METRICS_BYTES:
        return Result(error=f"returned more than {_MAX_METRICS_BYTES // 2**20} MiB of metrics")
    if returned is None:
        return Result(None, metrics)
    if isinstance(returned, str | bytes) or not hasattr(returned, "__float__"):
        return Result(error=f"returned {returned!r:.200}, which is not a number, None or a mapping with 'score'")
    if not math.isfinite(value := float(returned)):
        return Result(error=f"returned {value}, which is not a finite number")
    return Result(value, metrics)


def from_exception(error: BaseException) -> Result:
    if isinstance(error, Unavailable):
        return Result(error=str(error)[:_MAX_ERROR_CHARACTERS], retry_after=error.delay)
    trace = "".join(traceback.format_exception(error))
    return Result(error=describe(error)[:_MAX_ERROR_CHARACTERS], traceback=trace[-_MAX_TRACEBACK_CHARACTERS:])


def _plain(value: Any, depth: int = 1) -> Any:
    """A metric as JSON can hold it."""
    if depth > MAX_DEPTH:
        raise ValueError(f"a metric {TOO_DEEP}")
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item, depth + 1) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)
