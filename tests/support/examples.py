"""Running an example's config with a scripted policy in place of the model."""

import asyncio
import json
import re
import shutil
import subprocess
import sys

from infra.settings.load import load_config
from producers.data.dataset import rows_of
from reward_workers.scorer import PendingSample
from tests.support.agents import SAMPLE_META, rollouts
from tests.support.parts import ROOT
from tests.support.rewards import started_scorer


class Example:
    """A copy of an example's folder, with its data. `python` is the command of the example's own environment."""

    def __init__(self, name, parent, python=None):
        self.folder = shutil.copytree(ROOT / "examples" / name, parent / name)
        if (script := self.folder / "make_data.py").exists():
            subprocess.run([*(python or [sys.executable]), script], check=True)
        path = self.folder / "config.yaml"
        overrides = [
            f"agents.{name}.kwargs.run={json.dumps([*python, *agent.kwargs['run'][1:]])}"
            for name, agent in load_config(path).agents.items()
            if agent.use == "command"
        ]
        self.config = load_config(path, overrides)

    def rows(self, part="train"):
        data = self.config.data
        return [
            row for source in getattr(data, part) for _, row in rows_of(source, data.columns, needs_ground_truth=False)
        ]

    async def play(self, row, *policies):
        """Run one rollout of the row for each policy, at the same time, and return their trajectories."""
        async with rollouts(self.config.model.name, config=self.config) as runner:
            return await asyncio.gather(*(runner.run(SAMPLE_META, row, policy) for policy in policies))

    async def rewards(self, trajectories):
        """Return what the config's rewards give to each trajectory."""
        assert [trajectory.error for trajectory in trajectories] == [None] * len(trajectories)
        scores = [[] for _ in trajectories]
        rewards = {name: reward.model_dump(exclude_unset=True) for name, reward in self.config.rewards.items()}
        async with started_scorer(rewards=rewards) as scorer:
            await scorer.score([[PendingSample(t, got.append)] for t, got in zip(trajectories, scores, strict=True)])
        return [score.reward for [score] in scores]


def bisecting(highest, form):
    """Return a reply for `Script` that plays Guess the Number by bisection, from the game's hints in the prompt."""

    def reply(prompt):
        low, high = 1, highest
        for hint in re.findall("target number is (higher|lower)", prompt):
            guess = (low + high) // 2
            low, high = (guess + 1, high) if hint == "higher" else (low, guess - 1)
        return form.replace("N", str((low + high) // 2))

    return reply
