"""What a run has: its batches, and the values that its samples can be filtered by."""

from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot
from rewardstream.dashboard.index.summary import most_frequent


def count_failures(index: IndexSnapshot) -> dict[str, Any]:
    """Return what the page's header needs: the numbers of failures, and the names of the shadow pools."""
    samples, shadow = index.summary("samples"), index.summary("shadow")
    return {
        "failed": samples["outcome"]["failed"] + samples["outcome"]["unreadable"],
        "shadow_failed": shadow["outcome"]["failed"] + shadow["outcome"]["unreadable"],
        "pools": sorted(filter(None, shadow["pool"])),
    }


def list_batches(index: IndexSnapshot) -> list[dict[str, Any]]:
    return [{"name": batch.name, "kind": batch.kind, "step": batch.step} for batch in index.batches.values()]


def list_choices(index: IndexSnapshot) -> dict[str, Any]:
    """Return each batch's number of samples, and the data sources, stop reasons, rewards and metrics that occur."""
    summary = index.summary("samples")
    return {
        "batches": [batch | {"size": summary["batch"][batch["name"]]} for batch in list_batches(index)],
        "sources": sorted(most_frequent(summary["source"])),
        "stops": sorted(most_frequent(summary["stop"])),
        "numbers": sorted(most_frequent(summary["numbers"])),
    }
