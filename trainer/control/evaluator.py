"""Evaluating the policy between steps."""

from trainer.checkpoints.run_state import RunState
from trainer.control.batch_source import BatchSource
from trainer.reporting.reporter import Reporter


class Evaluator:
    """The trainer's side of an evaluation. The producer sends the held-out prompts when `Publisher` announces one."""

    def __init__(self, state: RunState, batches: BatchSource, reporter: Reporter) -> None:
        self._state, self._batches, self._reporter = state, batches, reporter

    async def evaluate_if_due(self) -> None:
        """Wait for the evaluation and report it. Training pauses, so every answer comes from the current weights."""
        if self._state.is_evaluation_due:
            groups = await self._batches.take_evaluation()
            await self._reporter.write_evaluation(self._state.step, groups)
            await self._batches.acknowledge(groups)
