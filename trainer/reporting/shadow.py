"""Logging the scores of shadow pools beside the real rewards. Training never waits for a shadow score."""

import json
import statistics
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from infra.messages.types import ScoreMessage
from infra.output import atomically, drop_torn_line
from trainer.batches.groups import Group
from trainer.reporting.metrics import Metrics

_REMEMBERED_SAMPLES = 100_000


class ShadowLog:
    """The writer of `shadow.jsonl`. It remembers recent real rewards, since a shadow score may arrive steps later."""

    def __init__(self, pools: Collection[str], path: Path) -> None:
        self._pools, self._path = pools, path
        drop_torn_line(path)
        self._trained: OrderedDict[str, tuple[int, float | None]] = OrderedDict()
        """The step and the real reward of each recent sample, by its id."""
        self._arrived: OrderedDict[tuple[str, str], ScoreMessage] = OrderedDict()
        self._trained_count = 0
        self._logged_counts = Counter[str]()

    def add(self, score: ScoreMessage) -> None:
        if score.pool in self._pools and score.meta.kind == "train":
            self._arrived[score.pool, score.meta.id] = score

    def write(self, step: int, groups: Sequence[Group]) -> Metrics:
        """Writes the shadow scores that have arrived for this step and earlier ones, and returns their metrics."""
        if not self._pools:
            return {}
        # A failed rollout fails in every pool, which says nothing about a shadow reward.
        real = [score for group in groups for trajectory, score in group if trajectory.status == "generated"]
        self._trained.update((score.meta.id, (step, score.reward)) for score in real)
        self._trained_count += len(real)
        due = [self._arrived.pop(key) for key, score in list(self._arrived.items()) if score.meta.id in self._trained]
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(self._line_of(score)) + "\n" for score in due)
        self._logged_counts.update(score.pool for score in due)
        for remembered in (self._trained, self._arrived):
            while len(remembered) > _REMEMBERED_SAMPLES:
                remembered.popitem(last=False)
        metrics: Metrics = {}
        for pool in self._pools:
            own = [score for score in due if score.pool == pool]
            rewards = [score.reward for score in own if score.reward is not None]
            metrics[f"shadow/{pool}/mean"] = statistics.mean(rewards) if rewards else None
            metrics[f"shadow/{pool}/failed"] = sum(score.status == "failed" for score in own)
            metrics[f"shadow/{pool}/missed"] = self._trained_count - self._logged_counts[pool]
        return metrics

    def _line_of(self, score: ScoreMessage) -> dict[str, Any]:
        step, real_reward = self._trained[score.meta.id]
        line = {"id": score.meta.id, "step": step, "pool": score.pool, **score.report(), "real_reward": real_reward}
        return line | ({"traceback": score.traceback} if score.traceback else {})


def rewind_shadow_log(path: Path, aside: Path, step: int) -> None:
    """Move the lines of the steps after `step` to the file `aside`. New samples will get the ids of those steps."""
    if not path.exists():
        return
    drop_torn_line(path)
    with (
        atomically(path) as kept_draft,
        atomically(aside) as later_draft,
        kept_draft.open("wb") as kept,
        later_draft.open("wb") as later,
        path.open("rb") as lines,
    ):
        for line in filter(bytes.strip, lines):
            (kept if json.loads(line)["step"] <= step else later).write(line)
