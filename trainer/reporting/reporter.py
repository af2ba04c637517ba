"""Writing all that a run leaves for people to read."""

import contextlib
import logging
from collections.abc import Callable, Sequence

from infra.errors import InputError, ReportedError
from infra.output import OutputFolder, batch_stem
from infra.settings.config import Config
from infra.streams.meter import WorkTotals
from infra.tasks import run_blocking
from trainer.batches.failures import TooManyFailures
from trainer.batches.groups import Batch, Group
from trainer.reporting.archive import write_archive, write_failures
from trainer.reporting.metrics import Metrics, describe, eval_metrics
from trainer.reporting.metrics_file import MetricsFile
from trainer.reporting.resolved_config import write_resolved_config
from trainer.reporting.shadow import ShadowLog
from trainer.reporting.stop_notice import write_stop_notice
from trainer.reporting.token_archive import write_tokenizer, write_tokens
from trainer.reporting.trackers import Trackers

log = logging.getLogger(__name__)


class Reporter:
    """The writer of a run's metrics, archive and failures. It also counts the totals that `status` shows."""

    _trackers: Trackers

    def __init__(self, config: Config, metrics_file: MetricsFile, fence: Callable[[], None]) -> None:
        self._config, self._metrics_file, self._fence = config, metrics_file, fence
        self._output = OutputFolder(config.output)
        self.shadow_log = ShadowLog([pool.name for pool in config.pools if pool.shadow], self._output.shadow)
        self.totals = WorkTotals()

    async def open(self, run_id: str, step: int) -> None:
        """Record the settings with which the run goes on from `step`, and start the trackers, such as TensorBoard."""
        self._fence()
        self._output.stop_notice.unlink(missing_ok=True)
        await run_blocking(write_resolved_config, self._config, step)
        self._trackers = await run_blocking(Trackers, self._config, run_id)

    async def close(self) -> None:
        await run_blocking(self._trackers.close)

    async def write_metrics(self, metrics: Metrics) -> None:
        self._fence()
        await run_blocking(self._metrics_file.append, metrics)  # A disk that is writing a checkpoint syncs slowly.
        log.info("%s", describe(metrics))
        await run_blocking(self._trackers.write, metrics)

    async def write_samples(self, batch: Batch) -> None:
        stem = batch_stem("train", batch.step)
        if self._config.trainer.archive:
            path = self._output.archive / f"{stem}.jsonl"
            await run_blocking(self._write_tokens, stem, batch.groups)
            await run_blocking(write_archive, path, batch.step, batch.groups, batch.dropped)
        await run_blocking(self._write_failures, "train", batch.step, batch.groups, self._config.trainer.archive)

    async def write_evaluation(self, step: int, groups: Sequence[Group]) -> None:
        stem = batch_stem("eval", step)
        if self._config.trainer.archive:
            await run_blocking(self._write_tokens, stem, groups)
        await run_blocking(write_archive, self._output.evaluation(step), step, groups)
        await run_blocking(self._write_failures, "eval", step, groups, True)
        await self.write_metrics(await run_blocking(eval_metrics, step, groups, self._config.trainer.pass_mark))

    def write_stop(self, error: Exception) -> None:
        """Record the error that stops the run, with the failures that have caused it, if any have.

        Nothing is written if the folder has become another trainer's, or if its disk is the cause.
        """
        with contextlib.suppress(ReportedError, OSError):
            self._fence()
            batch = None
            if isinstance(error, TooManyFailures):
                batch = f"{error.kind}-{error.step}"
                self._write_failures(error.kind, error.step, error.groups, False)
            write_stop_notice(self._output, error, batch)

    async def finish_step(self, batch: Batch, metrics: Metrics) -> None:
        """Write a step's metrics, and add the step to the totals. The trainer counts as busy unless it waits."""
        await self.write_metrics(metrics)
        busy = metrics["time/step"] - metrics["time/wait"]
        samples = sum(map(len, batch.groups))
        step = WorkTotals(samples, int(metrics["updates/skipped"]), busy, full=busy, entries=1, held=busy)
        self.totals = WorkTotals._make(before + more for before, more in zip(self.totals, step, strict=True))

    def _write_failures(self, kind: str, step: int, groups: Sequence[Group], is_archived: bool) -> None:
        write_failures(self._output.failures / f"{batch_stem(kind, step)}.jsonl", step, groups, is_archived=is_archived)

    def _write_tokens(self, stem: str, groups: Sequence[Group]) -> None:
        if not self._output.tokens.exists():
            try:
                write_tokenizer(self._output.tokenizer, self._config.model.name)
            except InputError as error:
                log.warning("the dashboard will show tokens as ids: %s", error)
        write_tokens(self._output.tokens / f"{stem}.zip", groups)
