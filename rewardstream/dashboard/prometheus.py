"""Formats the runs' status and latest metrics for Prometheus."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily

_STAGE_GAUGES = {
    "backlog": "Entries that wait or are being worked on.",
    "oldest_seconds": "The age of the oldest entry in the backlog.",
    "rate": "Samples a second, over the last minute.",
    "capacity": "Samples a second while the stage has work.",
    "latency_seconds": "How long a worker holds an entry.",
    "failed": "Samples that the live workers have failed.",
    "workers": "Live workers.",
    "outdated": "Workers that run an old version of the rewards.",
}


class RunGauges(NamedTuple):
    """What is reported of one run."""

    name: str
    status: Mapping[str, Any]
    latest: Mapping[str, Any]
    """The latest value of each key of `metrics.jsonl`."""


class _RunsCollector:
    """A Prometheus collector with the gauges of some runs."""

    def __init__(self, runs: Sequence[RunGauges]) -> None:
        self._runs = runs

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for key, meaning in _STAGE_GAUGES.items():
            family = GaugeMetricFamily(f"rewardstream_stage_{key}", meaning, labels=["run", "stage", "pool"])
            for run in self._runs:
                for stage in (stage for stage in run.status["stages"] if stage[key] is not None):
                    value = len(stage[key]) if isinstance(stage[key], list) else stage[key]
                    family.add_metric([run.name, stage["name"], stage["pool"]], value)
            yield family
        for key, meaning, values in (
            ("up", "Whether the run's Redis answers.", [bool(run.status["stages"]) for run in self._runs]),
            ("step", "Steps that have been trained.", [run.latest.get("step", 0) for run in self._runs]),
            ("dead", "Dead entries.", [run.status.get("dead", 0) for run in self._runs]),
        ):
            family = GaugeMetricFamily(f"rewardstream_{key}", meaning, labels=["run"])
            for run, value in zip(self._runs, values, strict=True):
                family.add_metric([run.name], value)
            yield family
        family = GaugeMetricFamily("rewardstream_metric", "The latest value in metrics.jsonl.", labels=["run", "key"])
        for run in self._runs:
            for key, value in run.latest.items():
                if key != "step" and value is not None:
                    family.add_metric([run.name, key.encode(errors="replace").decode()], value)
        yield family


def exposition(runs: Sequence[RunGauges]) -> bytes:
    """Return the body of `/metrics`."""
    registry = CollectorRegistry()
    registry.register(_RunsCollector(runs))
    return generate_latest(registry)
