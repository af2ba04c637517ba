"""Keeping requests that start alike on one replica, for its prefix cache."""

from dataclasses import dataclass


@dataclass(slots=True)
class Route:
    url: str = ""
    """The replica that had the last request. The router fills it in, and leaves it only when it is in trouble."""
