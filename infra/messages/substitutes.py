"""What is sent in place of a user's value that neither msgpack nor JSON can hold. It needs no other package."""

import datetime
import decimal
import uuid
from typing import Any


def plain_substitute(value: Any) -> Any:
    """Return an array as a list, and a date, a decimal or a UUID as text. Raises TypeError for any other value."""
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent")
