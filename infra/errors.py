"""The errors that are shown to a user as one message, without a traceback of ours."""

INTERRUPTED = 130
"""The exit status of a command that a signal stopped before it was done."""


class ReportedError(Exception):
    """Says what was wrong, where, and what to do next."""

    exit_status = 1


class InputError(ReportedError):
    """Bad usage, config or input."""

    exit_status = 2


class RunError(ReportedError):
    """The work started, and cannot go on."""


class ServerError(Exception):
    """A model server works, and has no usable answer to this request."""


class Unavailable(Exception):
    """Raise this from a reward, an agent loop or a tool when something that it needs is down for now.

    The sample does not fail. It is tried again after `retry_after` seconds, as often as it takes.
    """

    def __init__(self, retry_after: float = 1.0, reason: str = "") -> None:
        super().__init__(reason or "it raised Unavailable")
        self.retry_after = float(retry_after)

    @property
    def delay(self) -> float:
        """`retry_after`, within reason."""
        return min(max(0.05, self.retry_after), 3600.0)
