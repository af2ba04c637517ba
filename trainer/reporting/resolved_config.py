"""Writing and reading `config.resolved.json`: the settings that a run has used, and the versions that have run."""

import contextlib
import json
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from infra.output import OutputFolder, atomically
from infra.settings.config import Config
from infra.settings.redaction import without_secrets

FORMAT = 1
_PACKAGES = ("rewardstream", "torch", "transformers", "peft", "vllm")


def write_resolved_config(config: Config, step: int) -> None:
    """Write every setting, with the defaults and without secrets, for a trainer that starts at `step`.

    The list `changes` says which settings and versions each resume has changed.
    """
    output = OutputFolder(config.output)
    settings = config.changed(output=config.output, trainer=config.trainer).settings
    resolved = {"format": FORMAT, **without_secrets(settings.model_dump()), "versions": _versions()}
    earlier = read_resolved_config(output)
    before, now = dotted_settings(earlier or resolved), dotted_settings(resolved)
    changes = [change for change in earlier.get("changes", ()) if change["step"] <= step]
    changes += [
        {"step": step, "key": key, "before": before.get(key), "after": now.get(key)}
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    with atomically(output.resolved_config) as draft:
        draft.write_text(json.dumps(resolved | {"changes": changes}, indent=2) + "\n")


def read_resolved_config(output: OutputFolder) -> dict[str, Any]:
    """Return the file's content, or an empty mapping if the folder has no such file that this release can read."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        resolved = json.loads(output.resolved_config.read_bytes())
        if isinstance(resolved, dict) and resolved.get("format") == FORMAT:
            return resolved
    return {}


def dotted_settings(resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's settings and versions by their dotted keys, such as `data.train.0.file`."""
    return _dotted({name: value for name, value in resolved.items() if name not in ("format", "changes")}, "")


def _dotted(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(place): item for place, item in enumerate(value)}
        flat |= _dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
