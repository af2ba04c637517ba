"""What the page shows of an output folder. Each read is bounded by one step, or goes on from an offset."""

import json
from collections import defaultdict
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from infra.output import OutputFolder, numbered
from rewardstream.offline.agreement import correlation

Row = dict[str, Any]

GROUPS_PER_PAGE = 50
_FAILURE_FILES, _SHADOW_BYTES = 50, 2**20


class Results:
    def __init__(self, root: Path) -> None:
        self.output = OutputFolder(root)
        self._folders = {"train": self.output.archive, "eval": self.output.evaluations}

    def steps(self) -> dict[str, list[int]]:
        return {kind: sorted(step for step, _ in numbered(folder)) for kind, folder in self._folders.items()}

    def groups(self, kind: str, step: int, start: int) -> Row:
        """Raises KeyError or FileNotFoundError for a step that is not there."""
        with (self._folders[kind] / f"{step:06d}.jsonl").open("rb") as file:
            rows = (json.loads(line, parse_constant=str) for line in file)
            groups = groupby(rows, lambda row: row["group"])
            page = [list(group) for _, group in islice(groups, start, start + GROUPS_PER_PAGE + 1)]
        return {"groups": page[:GROUPS_PER_PAGE], "next": start + GROUPS_PER_PAGE if page[GROUPS_PER_PAGE:] else None}

    def failures(self) -> list[Row]:
        """The latest, with those of one cause together."""
        causes: dict[str, Row] = {}
        for path in sorted(self.output.failures.glob("[0-9]*.jsonl"), reverse=True)[:_FAILURE_FILES]:
            for row in map(json.loads, path.read_bytes().splitlines()):
                cause = causes.setdefault(row["error"], {**row, "step": int(path.stem.partition("-")[0]), "count": 0})
                cause["count"] += 1
        return list(causes.values())[:100]

    def shadows(self) -> list[Row]:
        """Each shadow pool's latest rewards, beside the real ones."""
        if not self.output.shadow.exists():
            return []
        with self.output.shadow.open("rb") as file:
            start = file.seek(max(0, self.output.shadow.stat().st_size - _SHADOW_BYTES))
            lines = file.read().split(b"\n")[bool(start) : -1]
        pairs = defaultdict(list)
        for row in map(json.loads, lines):
            if row["reward"] is not None and row["real_reward"] is not None:
                pairs[row["pool"]].append((row["real_reward"], row["reward"]))
        return [{"pool": pool, "pairs": own[-1000:], "correlation": correlation(own)} for pool, own in pairs.items()]
