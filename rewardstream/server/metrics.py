"""The server's metrics for Prometheus. A label holds only a team's name from the config, or a status."""

from collections import Counter as Tally
from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from infra.messages.types import Status
from rewardstream.server.allowance import Allowance

HUNG_UP = 499
"""The status under which a request is counted if its caller has hung up. nginx uses the same number."""

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class ServerMetrics:
    """The counts of one server since its start, by team."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "rewardstream_http_requests", "Requests to score, by HTTP status.", ["team", "code"], registry=registry
        )
        self._samples = Counter(
            "rewardstream_http_samples", "Samples that were answered, by status.", ["team", "status"], registry=registry
        )
        self._open = Gauge("rewardstream_http_open_samples", "Samples in open requests.", ["team"], registry=registry)
        self._seconds = Histogram(
            "rewardstream_http_request_seconds",
            "How long the requests took that were scored.",
            ["team"],
            buckets=_SECONDS,
            registry=registry,
        )

    def add_team(self, team: str, samples: Allowance) -> None:
        """Start a team's series at 0. Prometheus sees no increase in a series that appears with its first count."""
        self._open.labels(team).set_function(lambda: samples.used)
        self._seconds.labels(team)
        for status in get_args(Status):
            self._samples.labels(team, status)
        for code in (200, 400, 413, 429, HUNG_UP):
            self._requests.labels(team, code)

    def count_request(self, team: str, code: int, seconds: float) -> None:
        self._requests.labels(team, code).inc()
        if code == 200:
            self._seconds.labels(team).observe(seconds)

    def count_samples(self, team: str, statuses: Iterable[str]) -> None:
        for status, count in Tally(statuses).items():
            self._samples.labels(team, status).inc(count)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
