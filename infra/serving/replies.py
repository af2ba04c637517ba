"""What a reply of an OpenAI-compatible server says, where its status alone would mislead."""

import json
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

_LONGEST_RETRY_AFTER = 3600.0
_NO_CREDIT = ("insufficient_quota", "billing_not_active", "credit_balance_exhausted")


def status_meant(status: int, body: bytes) -> int:
    """A gateway that sends its 200 early can report a later error only in the body."""
    if status == 200 and b'"error"' in body and (error := _error_in(body)):
        code = error.get("code")
        return code if isinstance(code, int) and 400 <= code < 600 else 502
    return status


def is_busy(status: int, body: bytes) -> bool:
    """Whether to try later. OpenAI also answers 429 to a request that alone is over the limit of tokens a minute."""
    return status in (402, 408, 429) and not str(_error_in(body).get("message")).startswith("Request too large")


def lacks_credit(status: int, body: bytes) -> bool:
    error = _error_in(body) if status == 429 else {}
    return status == 402 or error.get("code") in _NO_CREDIT or error.get("type") in _NO_CREDIT


def seconds_to_stay_away(headers: Mapping[str, str]) -> float | None:
    """`Retry-After` is a number of seconds or a date. Zero is no rest at all, so it gets the usual backoff."""
    for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1.0)):
        value = headers.get(name, "")
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time() if ":" in value else float(value) * unit
        except ValueError:
            continue
        if seconds > 0:
            return min(seconds, _LONGEST_RETRY_AFTER)
    return None


def json_object(body: bytes) -> dict[str, Any] | None:
    """None for any other body, such as a gateway's page."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def tokens_in(fields: dict[str, Any] | None, kind: str) -> int | None:
    """A count of the reply's `usage`, if it has a sound one."""
    match fields:
        case {"usage": dict(usage)} if isinstance(count := usage.get(kind), int | float) and 0 <= count < 2**53:
            return int(count)
    return None


def _error_in(body: bytes) -> dict[str, Any]:
    fields = json_object(body) or {}
    error = None if fields.get("choices") else fields.get("error")
    return error if isinstance(error, dict) else {"message": error} if error else {}
