"""Reading the command's arguments: configs, output folders, and `KEY=VALUE` overrides of the configs."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from infra.errors import InputError
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.settings.load import load_config

log = logging.getLogger(__name__)


class RunSource(NamedTuple):
    """A run to show. It has a config only if it was named by one."""

    name: str
    output: OutputFolder
    config: Config | None


def read_sources(first: Path, others: Sequence[str]) -> list[RunSource]:
    """Return the runs, each with a name of its own. An argument such as `runs/lr=0.1` is a path if that path exists."""
    overrides = [word for word in others if re.match(r"[^/=]*=", word) and not os.path.exists(word)]
    paths = [first, *(Path(word) for word in others if word not in overrides)]
    sources = list({source.output.root.resolve(): source for source in (_read(p, overrides) for p in paths)}.values())
    if overrides and not any(source.config for source in sources):
        log.warning(
            "%s is ignored, since it is no path, and there is no config to override", overrides[0].split("=")[0]
        )
    uses = Counter(source.name for source in sources)
    folders = [Path(os.path.abspath(source.output.root)) for source in sources]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [
        source._replace(name=str(folder.relative_to(shared))) if uses[source.name] > 1 else source
        for source, folder in zip(sources, folders, strict=True)
    ]


def _read(path: Path, overrides: Sequence[str]) -> RunSource:
    if not path.is_dir():
        config = load_config(path, overrides)
        return RunSource(config.run, OutputFolder(config.output), config)
    output = OutputFolder(path)
    if not output.record.exists() and not output.baselines.exists():
        raise InputError(f"{path} has no run.json, so it is no run's output folder. Name that folder, or a config")
    return RunSource(Path(os.path.abspath(path)).name, output, None)
