"""A run's settings, and the results of the command `eval`."""

import contextlib
import json
from typing import Any

from infra.output import OutputFolder
from rewardstream.dashboard.stored.samples import parse_json
from trainer.reporting.resolved_config import dotted_settings, read_resolved_config


def show_settings(output: OutputFolder) -> dict[str, Any]:
    """Return the settings by their dotted keys. Of a run of release 0.1, only those in `run.json` are known."""
    if resolved := read_resolved_config(output):
        return {"settings": dotted_settings(resolved), "changes": resolved["changes"], "is_whole": True}
    return {"settings": dotted_settings(read_record(output).get("fixed", {})), "changes": [], "is_whole": False}


def read_record(output: OutputFolder) -> dict[str, Any]:
    """Return the content of `run.json`, which is empty before the run's start."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(output.record.read_bytes()))
    return {}


def list_offline_evaluations(output: OutputFolder) -> list[dict[str, Any]]:
    """Return the metrics of each baseline, and then of each checkpoint that `eval` has evaluated."""
    evaluations = []
    for path in (*sorted(output.baselines.glob("[!.]*.json")), *sorted(output.offline.glob("eval-*.json"))):
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            metrics = dict(parse_json(path.read_bytes()))
            evaluations.append({"batch": f"{path.parent.name}/{path.stem}", "metrics": metrics})
    return evaluations
