"""From each reward's result to the pool's score."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from infra.messages.types import Score, Ticket
from reward_workers.results import Result


def weighted(values: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(weights[name] * value for name, value in values.items())


def combine(
    ticket: Ticket, results: Mapping[str, Result], weights: Mapping[str, float], pool: str, fingerprint: str
) -> Score:
    """One failed reward fails the sample. Rewards that do not apply add nothing; if none does, it is skipped."""
    results = {name: results[name] for name in weights}
    values = {name: result.value for name, result in results.items() if result.value is not None}
    errors = [f"{name}: {result.error}" for name, result in results.items() if result.error]
    total = weighted(values, weights)
    if not math.isfinite(total):
        errors.append(f"the rewards add up to {total}")
    return Score(
        ticket=ticket,
        pool=pool,
        fingerprint=fingerprint,
        status="failed" if errors else "scored" if values else "skipped",
        reward=total if values and not errors else None,
        rewards={name: result.value for name, result in results.items()},
        metrics=_merge_metrics(results),
        error="; ".join(errors) or None,
        traceback=next((result.traceback for result in results.values() if result.traceback), None),
    )


def _merge_metrics(results: Mapping[str, Result]) -> dict[str, Any]:
    """A key that several rewards return is kept for each, as `NAME/KEY`."""
    if not any(result.metrics for result in results.values()):
        return {}
    uses = Counter(key for result in results.values() for key in result.metrics)
    return {
        key if uses[key] == 1 else f"{name}/{key}": value
        for name, result in results.items()
        for key, value in result.metrics.items()
    }
