"""The expected outcome of each sample, worked out without the product."""

import json
import time
from collections import defaultdict
from itertools import groupby, pairwise

from producers.data.samples import read_archive
from tests.chaos.rewards import check_large_values, mark, verdict
from tests.support.endpoint import says
from tests.support.files import read_jsonl, step_lines


class Ledger:
    """A checker of every score in the fault run. It also plays the judge, so it knows which samples may fail."""

    def __init__(self):
        self.judge_fault = None
        """How the judge misbehaves now: "429", "500", "rubbish", "silence" or None."""
        self.may_fail = set()
        """The samples to which the judge has given rubbish, silence or a 500."""
        self.replies = defaultdict(set)
        """The ids of the entries in which Redis has delivered a score, by sample, pool and the client's lease."""
        self.checked = self.failed = 0

    def judge(self, text, _):
        """Answer one request to the judge."""
        made = text.split()[0]
        fault = self.judge_fault
        if fault in ("500", "rubbish", "silence"):
            self.may_fail.add(made)
        time.sleep(7 if fault == "silence" else 0)
        if fault in ("429", "500"):
            return int(fault), {"error": {"message": "not now"}}
        return says("I like it" if fault == "rubbish" else json.dumps({"score": verdict(made)}))

    def check_group(self, rows):
        """Check a group's scores. A row has a sample's `response`, `evidence`, `data_source` and `score`."""
        peers = sum(mark(row["evidence"]["made"]) for row in rows)
        if len(rows) == 1:  # An evaluation with one sample for each prompt leaves out the reward for groups.
            peers = None
        for row in rows:
            made = row["evidence"]["made"]
            score = row["score"]
            is_judged = row["data_source"] == "judged"
            self.checked += 1
            assert score["metrics"].get("mark") == mark(made + row["response"]), row
            assert score["metrics"].get("peers") == peers, row
            if score["status"] == "failed":
                self.failed += 1
                assert made in self.may_fail and score["error"].startswith("judge:") and score["reward"] is None, row
            else:
                expected = row["response"].count("a") / 4 + 0.1 * verdict(made) * is_judged
                assert abs(score["reward"] - expected) < 1e-9, row

    def check_replies(self, losses):
        """Check that a sample got a second score only if Redis had lost the first, at one of the times in `losses`."""
        for sample, ids in self.replies.items():
            for first, second in pairwise(sorted(int(entry_id.split(b"-")[0]) for entry_id in ids)):
                assert any(first <= 1000 * loss < second + 1 for loss in losses), f"{sample} was scored twice"

    def check_training(self, folder, steps, groups, size, max_staleness):
        """Check each step's rows, scores and metrics. The data is not shuffled, so row n is prompt n."""
        lines = step_lines(folder)
        assert [line["step"] for line in lines] == list(range(1, steps + 1))
        used = []
        for line in lines:
            rows = read_jsonl(folder / f"out/archive/{line['step']:06d}.jsonl")
            prompts = [row["extra"]["row"] for row in rows[::size]]
            assert [row["extra"]["row"] for row in rows] == [number for number in prompts for _ in range(size)]
            assert sum(not row["dropped"] for row in rows) == groups * size
            used += prompts
            for row in (row for row in rows if row["extra"]["agent_name"] != "marked"):
                assert [branch[-1]["content"] for branch in row["branches"]] == row["evidence"]["replies"], row
            rewards = [row["score"]["reward"] for row in rows if row["score"]["status"] == "scored"]
            assert abs((line["reward/mean"] or 0) * len(rewards) - sum(rewards)) < 1e-9
            assert line["staleness/max"] <= max_staleness
        assert sorted(used) == list(range(len(used))), "a prompt was left out, or was trained on twice"
        assert used != sorted(used) and len(used) > steps * groups, "no prompt was overtaken, or none was replaced"
        for path in (*folder.glob("out/archive/*.jsonl"), *folder.glob("out/evaluations/*.jsonl")):
            for _, sample in read_archive(path):
                check_large_values(sample)
            for _, group in groupby(read_jsonl(path), lambda row: row["group"]):
                self.check_group(list(group))
