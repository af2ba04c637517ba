"""`rewardstream score`: scores a file of responses, through the same streams and workers as a run."""

import asyncio
import contextlib
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from infra.errors import INTERRUPTED, InputError
from infra.messages.types import DEFAULT_POOL, ScoreMessage
from infra.processes import tune_for_many_messages
from infra.settings.config import Config
from infra.settings.load import load_config
from infra.tasks import gather_or_cancel, race, run_blocking
from producers.clients.submit import Submitter
from producers.data.samples import read_labelled_samples
from producers.data.unrewarded import UnrewardedRows
from rewardstream.configs import config_of, for_scoring_only, rewards_from_options, rewards_needing_ground_truth
from rewardstream.launcher.console import show
from rewardstream.scoring.session import default_workers, with_scoring
from rewardstream.scoring.spool import SampleSpool

SOME_FAILED = 3
"""The exit status of a command that has finished, but could not score some samples."""
_SUMMED_METRICS = ("judge_prompt_tokens", "judge_completion_tokens", "truncated")
_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class ScoreCommand:
    """One call of `rewardstream score`, with its options."""

    file: Path
    uses: Sequence[str]
    config_path: Path | None
    workers: int | None
    timeout: float | None
    patience: float
    out: Path | None
    debug: bool

    async def run(self, stop: asyncio.Event) -> int:
        """Score the file, and return the exit status."""
        self._check_options()
        config = self._config()
        summary = _ScoreSummary()
        spool, is_checked = SampleSpool(self.file), asyncio.Event()

        async def check_and_score() -> None:
            """Check the file while the workers start. Its first rows tell how many workers it can keep busy."""
            workers = await run_blocking(self._count_rows, default_workers())
            await gather_or_cancel(
                check(),
                with_scoring(config, write_scores, show, patience=self.patience, workers=workers, debug=self.debug),
            )

        async def check() -> None:
            summary.rows = await run_blocking(self._check_file, config, spool)
            is_checked.set()

        async def write_scores(submitter: Submitter) -> None:
            await is_checked.wait()
            tune_for_many_messages()
            with self._open_output() as out:
                async for label, score in submitter.score_encoded(spool.read_again()):
                    out.write(json.dumps({"id": label.id, **score.report()}) + "\n")
                    summary.add(label.id, score)

        with contextlib.closing(spool):
            await race(check_and_score(), stop.wait())
        show(summary.describe())
        if stop.is_set():
            return INTERRUPTED
        return SOME_FAILED if summary.counts["failed"] else 0

    def _check_options(self) -> None:
        for option, seconds in (("--timeout", self.timeout), ("--patience", self.patience)):
            if seconds is not None and not 0 < seconds < math.inf:
                raise InputError(f"{option} must be a number of seconds above 0")
        if not self.uses and not self.config_path:
            raise InputError("name a reward, as in --reward math, or a config that has some, with --config")
        if self.out and self.out.exists() and self.file.exists() and self.out.samefile(self.file):
            raise InputError(f"--out would overwrite the input, {self.file}")

    def _config(self) -> Config:
        """Return the config to score with, after applying the options to it."""
        config = load_config(self.config_path) if self.config_path else config_of({})
        if config.redis.url:
            if self.uses or self.timeout or self.workers or self.debug:
                raise InputError(
                    "with a redis.url, the workers that run there do the scoring, with their own rewards. "
                    "Leave out --reward, --timeout, --workers and --debug, or the URL"
                )
            return config
        config = for_scoring_only(config, rewards_from_options(self.uses) or None)
        timeout = {"timeout": self.timeout} if self.timeout else {}
        workers = {"workers": self.workers} if self.workers else {}
        rewards = {name: reward.model_copy(update=timeout) for name, reward in config.rewards.items()}
        pools = {p.name: p.settings.model_copy(update=workers) for p in config.pools if p.name != DEFAULT_POOL}
        scoring = config.scoring.model_copy(update={**workers, "pools": pools})
        return config.changed(rewards=rewards, scoring=scoring)

    def _count_rows(self, limit: int) -> int:
        """Return the number of the file's rows, but at most `limit`. Raises InputError if it has none."""
        if not (count := sum(1 for _ in islice(read_labelled_samples(self.file), limit))):
            raise InputError(f"{self.file} has no rows")
        return count

    def _check_file(self, config: Config, spool: SampleSpool) -> int:
        """Read the whole file before anything is scored, so that a bad row wastes no work. Return its row count."""
        has_truth = Counter[bool]()
        unrewarded = UnrewardedRows(config)
        for label, sample in spool.read():
            has_truth[sample.ground_truth is not None] += 1
            unrewarded.add(label.place, sample.data_source)
        needing = rewards_needing_ground_truth(config)
        if needing and not has_truth[True]:
            raise InputError(
                f"{self.file}: the reward {needing[0]!r} needs a column 'ground_truth', and no row has one"
            )
        if not config.redis.url and (problem := unrewarded.describe()):
            show(f"warning: {problem}.")
        return has_truth.total()

    @contextlib.contextmanager
    def _open_output(self) -> Iterator[TextIO]:
        if self.out is None:
            yield sys.stdout
            return
        try:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            with self.out.open("w", encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise InputError(f"--out: cannot write {self.out}: {error.strerror}") from error


class _ScoreSummary:
    """The running totals of the command, for its progress lines and its last line."""

    def __init__(self) -> None:
        self.rows = 0
        self.counts: Counter[str] = Counter()
        self._metric_totals: Counter[str] = Counter()
        self._reward_total = 0.0
        self._first_failure = ""
        self._began = self._last_progress = time.monotonic()

    def add(self, row_id: object, score: ScoreMessage) -> None:
        """Count one score, and show the progress now and then."""
        self.counts[score.status] += 1
        self._reward_total += score.reward or 0.0
        for key, value in score.metrics.items():
            if key.endswith(_SUMMED_METRICS) and type(value) is int:
                self._metric_totals[key] += value
        if score.status == "failed" and not self._first_failure:
            failure = f"\nThe first failure, with id {row_id!r}: {score.error}\n{score.traceback or ''}"
            self._first_failure = failure.rstrip()
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            show(f"{self.counts.total()} of {self.rows} rows")

    def describe(self) -> str:
        counts = ", ".join(f"{self.counts[status]} {status}" for status in ("scored", "failed", "skipped"))
        mean = f". Mean reward {self._reward_total / self.counts['scored']:.4g}" if self.counts["scored"] else ""
        totals = "".join(f". {key}: {total}" for key, total in self._metric_totals.items() if total)
        return f"{counts} in {time.monotonic() - self._began:.1f} s{mean}{totals}.{self._first_failure}"
