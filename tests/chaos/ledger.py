"""What should have come of each sample, worked out without the product."""

import json
import time
from collections import defaultdict
from itertools import groupby, pairwise

from tests.chaos.rewards import mark, verdict
from tests.support.endpoint import says
from tests.support.files import read_jsonl, step_lines


class Ledger:
    def __init__(self):
        self.judge_mood = None
        self.wronged = set()
        """The samples to which the judge has given rubbish, silence or a 500. Only these may fail."""
        self.replies = defaultdict(set)
        """The ids of the entries in which Redis has delivered a score, by sample and pool."""
        self.checked = self.failed = 0

    def judge(self, text, _):
        made, mood = text.split()[0], self.judge_mood
        if mood in ("500", "rubbish", "silence"):
            self.wronged.add(made)
        time.sleep(7 if mood == "silence" else 0)
        if mood in ("429", "500"):
            return int(mood), {"error": {"message": "not now"}}
        return says("I like it" if mood == "rubbish" else json.dumps({"score": verdict(made)}))

    def check_group(self, rows):
        """Each row has a sample's `response`, `evidence` and `data_source`, and the `score` that it got."""
        peers = sum(mark(row["evidence"]["made"]) for row in rows)
        for row in rows:
            made, score, is_judged = row["evidence"]["made"], row["score"], row["data_source"] == "judged"
            self.checked += 1
            assert (score["metrics"].get("mark"), score["metrics"].get("peers")) == (
                mark(made + row["response"]),
                peers,
            ), row
            if score["status"] == "failed":
                self.failed += 1
                assert made in self.wronged and score["error"].startswith("judge:") and score["reward"] is None, row
            else:
                expected = row["response"].count("a") / 4 + 0.1 * verdict(made) * is_judged
                assert abs(score["reward"] - expected) < 1e-9, row

    def check_replies(self, losses):
        """A second score is right only if Redis has lost the first."""
        for sample, ids in self.replies.items():
            for first, second in pairwise(sorted(int(entry_id.split(b"-")[0]) for entry_id in ids)):
                assert any(first <= 1000 * loss < second + 1 for loss in losses), f"{sample} was scored twice"

    def check_training(self, folder, steps, groups, size):
        """The data is not shuffled, so row n is prompt n."""
        lines = step_lines(folder)
        assert [line["step"] for line in lines] == list(range(1, steps + 1))
        for line in lines:
            rows = read_jsonl(folder / f"out/archive/{line['step']:06d}.jsonl")
            first = (line["step"] - 1) * groups
            assert [row["extra"]["row"] for row in rows] == [first + n // size for n in range(groups * size)]
            rewards = [row["score"]["reward"] for row in rows if row["score"]["status"] == "scored"]
            assert abs((line["reward/mean"] or 0) * len(rewards) - sum(rewards)) < 1e-9 and line["staleness/max"] <= 1
        for path in (*folder.glob("out/archive/*"), *folder.glob("out/evaluations/*")):
            for _, group in groupby(read_jsonl(path), lambda row: row["group"]):
                self.check_group(list(group))
