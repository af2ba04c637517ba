"""Where a run stands, according to its output folder."""

from collections.abc import Callable

from infra.messages.types import SampleMeta
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.tasks import run_blocking
from trainer.batches.groups import Batch
from trainer.checkpoints.folders import CheckpointFolders
from trainer.checkpoints.journal import Journal
from trainer.checkpoints.run_record import RunRecord
from trainer.reporting.metrics_file import MetricsFile


class RunState:
    """A run's current step and position in the data, with the files from which a new trainer would learn them."""

    def __init__(self, config: Config, record: RunRecord, fence: Callable[[], None]) -> None:
        """`fence` is called before each write. It raises if another trainer has taken over the output folder."""
        self._settings, self._has_eval_data, self._fence = config.trainer, bool(config.data.eval), fence
        self.output = OutputFolder(config.output)
        self.record = record
        self.metrics_file = MetricsFile(self.output)
        self.checkpoints = CheckpointFolders(self.output, self._settings.keep_checkpoints, fence)
        self.journal = Journal(config, fence)
        self.step = self.checkpoints.newest.step
        """The last step whose batch is in the journal or in a checkpoint. It is also the policy version."""
        self.position = self.checkpoints.newest.position
        """The prompts that the steps up to `step` have used."""
        if (last := self.journal.last_step()) > self.step:
            self.step, self.position = last, self.journal.read(last).position

    @property
    def dropped(self) -> int:
        """The number of groups that dynamic sampling has replaced so far."""
        return self.position.used - self.step * self._settings.groups_per_step

    @property
    def has_steps_left(self) -> bool:
        return self.step < self._settings.steps

    @property
    def is_finished(self) -> bool:
        """Whether all steps are trained, and `final/` has the last one's model."""
        return not self.has_steps_left and self.record.finished == self.step

    @property
    def is_evaluation_due(self) -> bool:
        """Whether the current step still needs an evaluation: at the start, at the end, or by `eval_every`."""
        every = self._settings.eval_every
        is_scheduled = self.step == 0 or not self.has_steps_left or (every is not None and self.step % every == 0)
        return self._has_eval_data and is_scheduled and self.step not in self.metrics_file.evaluated_steps

    def needs(self, meta: SampleMeta) -> bool:
        """Returns whether the run has yet to use this sample, so that its entries must stay in Redis."""
        if meta.kind == "eval":
            # The evaluation of a later step belongs to a trainer that has taken over, and must not be acknowledged.
            return meta.step > self.step or (meta.step == self.step and self.is_evaluation_due)
        return meta.kind == "train" and not self.position.is_used(meta.number)

    async def advance(self, batch: Batch) -> None:
        """Write the batch to the journal, and make its step the current one."""
        await run_blocking(self.journal.write, batch)
        self.step, self.position = batch.step, batch.position

    def update_record(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        self._fence()
        self.record.save(self.output)
