"""`rewardstream score`: a file of responses, through the same streams and workers as a run."""

import asyncio
import contextlib
import json
import math
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ruamel.yaml import YAML

from infra.errors import INTERRUPTED, InputError
from infra.messages.types import Score
from infra.settings.config import Config
from infra.settings.load import load_config
from infra.settings.schema import ENV_PREFIX, RESERVED_REWARD_NAMES, RewardSettings, Settings
from infra.streams.broker import Broker
from infra.streams.keys import DEFAULT_POOL, pool_group
from infra.tasks import compute, race
from producers.samples import read_samples
from producers.submit import score_samples
from reward_workers.builtins import NEED_GROUND_TRUTH
from rewardstream.launcher.cores import thread_environment, usable_cores
from rewardstream.launcher.display import show
from rewardstream.launcher.server import connected
from rewardstream.launcher.supervisor import Supervisor

SOME_FAILED = 3
_MOST_DEFAULT_WORKERS = 4


@dataclass(frozen=True)
class ScoreJob:
    file: Path
    uses: Sequence[str]
    config_path: Path | None
    workers: int | None
    timeout: float | None
    patience: float
    out: Path | None

    async def run(self, stop: asyncio.Event) -> int:
        self._check_options()
        config = load_config(self.config_path) if self.config_path else Config(Settings.model_construct(), Path("-"))
        rewards = self._rewards(config)
        summary = _Summary()

        async def work() -> None:
            rows = await compute(self._check_file, rewards)
            if not config.redis.url:
                await self._start_workers(config, rewards, broker, workers, Path(folder), rows)
            await broker.create_groups([(broker.keys.trajectories, pool_group(DEFAULT_POOL))])
            patience = self.patience + max((reward.timeout for reward in rewards.values()), default=0)
            with self._open_output() as out:
                async for row_id, score in score_samples(broker, read_samples(self.file), patience):
                    out.write(json.dumps({"id": row_id, **score.report()}) + "\n")
                    summary.add(row_id, score, rows)

        with tempfile.TemporaryDirectory() as folder:
            async with connected(config, None, show) as (broker, server), Supervisor(show) as workers:
                await race(work(), server.failure(), workers.failure(), stop.wait())
        show(summary.describe())
        return INTERRUPTED if stop.is_set() else SOME_FAILED if summary.counts["failed"] else 0

    def _check_options(self) -> None:
        for option, seconds in (("--timeout", self.timeout), ("--patience", self.patience)):
            if seconds is not None and not 0 < seconds < math.inf:
                raise InputError(f"{option} must be a number of seconds above 0")
        if not self.uses and not self.config_path:
            raise InputError("name a reward, as in --reward math, or a config that has some, with --config")
        if self.out and self.out.exists() and self.file.exists() and self.out.samefile(self.file):
            raise InputError(f"--out would overwrite the input, {self.file}")

    def _rewards(self, config: Config) -> dict[str, RewardSettings]:
        if config.redis.url:
            if self.uses or self.timeout or self.workers:
                raise InputError(
                    "with a redis.url, the workers that run there do the scoring, with their own rewards. "
                    "Leave out --reward, --timeout and --workers, or the URL"
                )
            return config.settings.rewards
        rewards = _named(self.uses) or config.rewards
        changes = {"timeout": self.timeout} if self.timeout else {}
        return {name: reward.model_copy(update=changes) for name, reward in rewards.items()}

    def _check_file(self, rewards: dict[str, RewardSettings]) -> int:
        """Read the file once before anything is scored, so that a bad row costs no work. Returns its length."""
        has_truth = Counter(sample.ground_truth is not None for _, sample in read_samples(self.file))
        if not has_truth:
            raise InputError(f"{self.file} has no rows")
        needing = [reward.use for reward in rewards.values() if reward.use in NEED_GROUND_TRUTH]
        if needing and not has_truth[True]:
            raise InputError(
                f"{self.file}: the reward {needing[0]!r} needs a column 'ground_truth', and no row has one"
            )
        return has_truth.total()

    async def _start_workers(
        self,
        config: Config,
        rewards: dict[str, RewardSettings],
        broker: Broker,
        workers: Supervisor,
        folder: Path,
        rows: int,
    ) -> None:
        path = folder / "config.yaml"
        content = {
            "run": config.run,
            "redis": {"url": broker.url, "lease": config.redis.lease},
            "rewards": {name: reward.model_dump() for name, reward in rewards.items()},
        }
        YAML(typ="safe", pure=True).dump(content, path)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        environment |= thread_environment(1)
        # The workers' config is in a temporary folder, so a module beside the user's config needs a way to be found.
        search = ["--search", str(config.path.absolute().parent)]
        configured = config.scoring.workers if "workers" in config.scoring.model_fields_set else None
        count = self.workers or configured or min(usable_cores(), _MOST_DEFAULT_WORKERS, rows)
        started = [workers.start_role("reward-worker", [str(path)], environment, search) for _ in range(count)]
        await asyncio.gather(*(worker.ready.wait() for worker in started))

    def _open_output(self) -> contextlib.AbstractContextManager[TextIO]:
        if self.out is None:
            return contextlib.nullcontext(sys.stdout)
        try:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            return self.out.open("w", encoding="utf-8")
        except OSError as error:
            raise InputError(f"--out: cannot write {self.out}: {error.strerror}") from error


def _named(uses: Sequence[str]) -> dict[str, RewardSettings]:
    """A reward is named after its function, or in full where that would not tell it from another."""
    if repeated := [use for use, count in Counter(uses).items() if count > 1]:
        raise InputError(f"--reward {repeated[0]} is repeated")
    if "" in uses:
        raise InputError("--reward is empty")
    names = Counter([*(use.rpartition(":")[2] for use in uses), *RESERVED_REWARD_NAMES])
    return {
        name if names[name := use.rpartition(":")[2]] == 1 else use: RewardSettings(
            use=os.path.abspath(use) if ".py:" in use else use
        )
        for use in uses
    }


class _Summary:
    _REPORT_SECONDS = 10

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._total, self._first_failure = 0.0, ""
        self._began = self._reported = time.monotonic()

    def add(self, row_id: object, score: Score, rows: int) -> None:
        self.counts[score.status] += 1
        self._total += score.reward or 0.0
        if score.status == "failed" and not self._first_failure:
            self._first_failure = (
                f"\nThe first failure, with id {row_id!r}: {score.error}\n{score.traceback or ''}".rstrip()
            )
        if time.monotonic() - self._reported > self._REPORT_SECONDS:
            self._reported = time.monotonic()
            show(f"{self.counts.total()} of {rows} rows")

    def describe(self) -> str:
        counts = ", ".join(f"{self.counts[status]} {status}" for status in ("scored", "failed", "skipped"))
        mean = f". Mean reward {self._total / self.counts['scored']:.4g}" if self.counts["scored"] else ""
        return f"{counts} in {time.monotonic() - self._began:.1f} s{mean}.{self._first_failure}"
