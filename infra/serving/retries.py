"""The retry policy for all HTTP requests: what a response means, and whether and when to try again.

Some statuses do not show who is at fault. A 500 may mean that the server is down, or that this one request breaks it.
The policy then sends a *canary*, a request that is known to be good, and sees whether the replica answers it.
"""

import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto

from infra.serving import provider_errors
from infra.serving.responses import HttpResponse, error_in

MAX_SERVER_ERRORS = 3
"""A request fails when it has got this many server errors from replicas that answer the canary."""

FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 10.0
_LONGEST_RETRY_AFTER_SECONDS = 3600.0


class ResponseKind(Enum):
    """The meaning of a response, as far as the response alone shows it."""

    SUCCESS = auto()
    OUTAGE = auto()
    """The replica cannot be reached, or is busy."""
    NO_CREDIT = auto()
    """The API key has no credit left, or has reached a limit on its spending."""
    SERVER_ERROR = auto()
    """Either the replica is down, or this request makes it fail."""
    BAD_REQUEST = auto()
    """The request is at fault."""
    FORBIDDEN = auto()
    """Either the API key is refused, or a gateway that moderates its inputs refuses this request."""
    MISCONFIGURED = auto()
    """The URL, the model or the API key is wrong."""

    @property
    def needs_backoff(self) -> bool:
        """Whether the replica should get no requests for a while."""
        return self in (ResponseKind.OUTAGE, ResponseKind.NO_CREDIT, ResponseKind.SERVER_ERROR)


class RetryDecision(Enum):
    """What the sender of a request does next."""

    ACCEPT = auto()
    RETRY = auto()
    """Send the request again, to another replica or when this replica's back-off has ended."""
    FAIL_REQUEST = auto()
    """Give up on this request, which fails only its own sample."""
    STOP_RUN = auto()
    """Stop the worker, because no request could succeed."""


def classify(response: HttpResponse | None) -> ResponseKind:
    """Return the meaning of a response. None stands for a replica that could not be reached."""
    if response is None:
        return ResponseKind.OUTAGE
    if response.status == 200:
        return ResponseKind.SUCCESS
    error = error_in(response.body)
    if provider_errors.refuses_this_request(error):
        return ResponseKind.BAD_REQUEST
    if provider_errors.lacks_credit(error):
        return ResponseKind.NO_CREDIT
    if provider_errors.is_busy(error):
        return ResponseKind.OUTAGE
    match response.status:
        case 401 | 404:
            return ResponseKind.MISCONFIGURED
        case 402:  # A server that names a time expects the request to pass then, without more credit.
            return ResponseKind.OUTAGE if response.retry_after else ResponseKind.NO_CREDIT
        case 403:
            return ResponseKind.FORBIDDEN
        case 408 | 429 | 529:
            return ResponseKind.OUTAGE
    return ResponseKind.SERVER_ERROR if response.status >= 500 else ResponseKind.BAD_REQUEST


async def _no() -> bool:
    return False


class RetryPolicy:
    """The retry policy of one request. It counts the server errors for which that request is to blame."""

    def __init__(
        self,
        overrides: Mapping[int, ResponseKind] | None = None,
        has_ever_worked: Callable[[], Awaitable[bool]] = _no,
    ) -> None:
        """`overrides` has the statuses that mean something special on the request's route.

        `has_ever_worked` tells whether the server has answered any request of this run.
        """
        self._overrides = overrides or {}
        self._has_ever_worked = has_ever_worked
        self._server_errors = 0

    async def decide(self, response: HttpResponse | None, canary: Callable[[], Awaitable[bool]] = _no) -> RetryDecision:
        """Decide what follows an attempt. `canary` tells whether the same replica answers a request that is good."""
        override = self._overrides.get(response.status) if response else None
        match override or classify(response):
            case ResponseKind.SUCCESS:
                return RetryDecision.ACCEPT
            case ResponseKind.OUTAGE:
                return RetryDecision.RETRY
            case ResponseKind.NO_CREDIT:  # Credit that runs out during a run can be topped up.
                return RetryDecision.RETRY if await self._has_ever_worked() else RetryDecision.STOP_RUN
            case ResponseKind.SERVER_ERROR:
                if await canary():
                    self._server_errors += 1
                return RetryDecision.FAIL_REQUEST if self._server_errors >= MAX_SERVER_ERRORS else RetryDecision.RETRY
            case ResponseKind.BAD_REQUEST:
                return RetryDecision.FAIL_REQUEST
            case ResponseKind.FORBIDDEN:
                return RetryDecision.FAIL_REQUEST if await canary() else RetryDecision.STOP_RUN
            case ResponseKind.MISCONFIGURED:
                return RetryDecision.STOP_RUN


def next_backoff(seconds: float) -> float:
    """Return the back-off that follows a back-off of `seconds`, for a replica that has failed again."""
    return min(2 * seconds, _LONGEST_BACKOFF_SECONDS)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that `Retry-After-Ms` or `Retry-After` asks for, as a number or as a date.

    Zero and past dates give None, so that the usual back-off applies.
    """
    for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1.0)):
        value = headers.get(name, "")
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time() if ":" in value else float(value) * unit
        except ValueError:
            continue
        if seconds > 0:
            return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)
    return None
