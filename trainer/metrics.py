"""What a run reports: `metrics.jsonl`, and the answers of each evaluation."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from infra.messages.types import Score
from infra.output import OutputFolder, atomically
from trainer.batch import Batch, Group

Line = dict[str, Any]


def step_metrics(step: int, groups: Sequence[Group], batch: Batch) -> Line:
    samples = [scored for group in groups for scored in group]
    generated = [trajectory for trajectory, _ in samples if trajectory.status == "generated"]
    return {
        "step": step,
        **_reward_means("reward", groups),
        **_metric_means([score for _, score in samples]),
        "samples/trained": batch.samples,
        "samples/failed": sum(score.status == "failed" for _, score in samples),
        "samples/skipped": sum(score.status == "skipped" for _, score in samples),
        "groups/with_signal": len(batch.groups),
        "response/tokens": _mean(trajectory.sample.token_count for trajectory in generated),
        "response/truncated": _mean(trajectory.sample.stop_reason == "length" for trajectory in generated),
        "staleness/max": max((step - 1 - trajectory.ticket.policy_version for trajectory in generated), default=0),
    }


def eval_metrics(step: int, groups: Sequence[Group]) -> Line:
    failed = sum(score.status == "failed" for group in groups for _, score in group)
    return {"step": step, **_reward_means("eval", groups), "eval/failed": failed}


def describe(line: Line) -> str:
    """A line of metrics in a few words."""
    prefix, title = ("eval/", "evaluation at step") if "eval/mean" in line else ("reward/", "step")
    means = {key: value for key, value in line.items() if key.startswith(prefix) and key != "eval/failed"}
    words = [f"{key} {'none' if value is None else format(value, '.3f')}" for key, value in means.items()]
    if failed := line.get("eval/failed") or line.get("samples/failed"):
        words.append(f"{failed} failed")
    if skipped := line.get("samples/skipped"):
        words.append(f"{skipped} skipped")
    return f"{title} {line['step']}: {', '.join(words)}"


def read_metrics(output: OutputFolder, offset: int = 0) -> tuple[list[Line], int]:
    """The whole lines from byte `offset` on, and the offset after them."""
    if not output.metrics.exists():
        return [], 0
    with output.metrics.open("rb") as file:
        file.seek(offset)
        data = file.read()
    end = data.rfind(b"\n") + 1
    return [json.loads(line) for line in data[:end].splitlines() if line.strip()], offset + end


class MetricsFile:
    def __init__(self, output: OutputFolder) -> None:
        """Drops a last line that a crash has torn."""
        self._output = output
        lines, end = read_metrics(output)
        if output.metrics.exists():
            os.truncate(output.metrics, end)
        self.trained = {line["step"] for line in lines if "eval/mean" not in line}
        self.evaluated = {line["step"] for line in lines if "eval/mean" in line}

    def write(self, line: Line) -> None:
        with self._output.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        (self.evaluated if "eval/mean" in line else self.trained).add(line["step"])


def write_answers(output: OutputFolder, step: int, groups: Sequence[Group]) -> None:
    """In the form that `rewardstream score` reads."""
    with atomically(output.evaluation(step)) as draft, draft.open("w", encoding="utf-8") as file:
        for [(trajectory, score)] in groups:
            columns = ("prompt", "response", "messages", "ground_truth", "data_source", "evidence", "stop_reason")
            row = {"id": trajectory.ticket.number} | {name: getattr(trajectory.sample, name) for name in columns}
            file.write(json.dumps(trajectory.sample.extra | row | {"score": score.report()}, default=repr) + "\n")


def _reward_means(prefix: str, groups: Sequence[Group]) -> Line:
    """A reward's mean covers the scored samples to which it applied."""
    scores = [score for group in groups for _, score in group]
    scored = [score for score in scores if score.status == "scored"]
    names = dict.fromkeys(name for score in scores for name in score.rewards)
    each = {f"{prefix}/{name}": _mean(score.rewards.get(name) for score in scored) for name in names}
    return {f"{prefix}/mean": _mean(score.reward for score in scored), **each}


def _metric_means(scores: Sequence[Score]) -> Line:
    """A key's mean covers the samples that have it as a number."""
    values = defaultdict(list)
    for score in scores:
        for key, value in score.metrics.items():
            if isinstance(value, int | float) and abs(value) < 1e300:
                values[key].append(value)
    return {f"metrics/{key}": _mean(numbers) for key, numbers in values.items()}


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(statistics.mean(present)) if present else None
