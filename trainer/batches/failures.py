"""The check that stops a run whose rewards or agents are broken."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from infra.errors import RunError
from trainer.batches.groups import Group, has_token_values

log = logging.getLogger(__name__)

_EMPTY_BATCHES_IN_A_ROW = 3
_ADVICE = (
    "After the fix, the same command scores these rollouts again, replaces those that an agent failed, and goes on. "
    "They keep the rows that they were made from, so a fault in the data needs --fresh."
)


class TooManyFailures(RunError):
    """The error for a batch with too many failed samples. The batch stays in Redis, and a resume scores it again."""

    def __init__(self, reason: str, kind: str, step: int, groups: Sequence[Group]) -> None:
        super().__init__(reason)
        self.kind, self.step, self.groups = kind, step, groups


class FailureCheck:
    """A check of each batch for too many failed samples, and for a series of batches without any reward."""

    def __init__(self, max_failed: float) -> None:
        self._max_failed = max_failed
        self._empty_batches = 0
        self._batches_without_token_values = 0

    def are_too_many(self, groups: Sequence[Group]) -> bool:
        """Returns whether the share of failed samples in the groups is over the limit."""
        return sum(map(_failed_in, groups)) > self._max_failed * sum(map(len, groups))

    def are_too_many_in_order(self, groups: Mapping[int, Group], groups_per_step: int) -> bool:
        """Returns whether these groups, by prompt number, would put a step over the limit if steps went in order."""
        failed_shares: dict[int, float] = defaultdict(float)
        for number, group in groups.items():
            failed_shares[number // groups_per_step] += _failed_in(group) / len(group)
        return max(failed_shares.values(), default=0) > self._max_failed * groups_per_step

    def reason_to_stop(self, batch_name: str, groups: Sequence[Group], is_typical: bool = True) -> str | None:
        """Returns why the run must stop at this batch, or None. Failures that do not stop it are logged.

        A batch that is not typical of the data may have any number of failures.
        """
        scores = [score for group in groups for _, score in group]
        failed = [score for score in scores if score.status == "failed"]
        if crashed := [
            trajectory for group in groups for trajectory, _ in group if trajectory.fixed_reward is not None
        ]:
            counts = f"{len(crashed)} of the {len(scores)} samples of {batch_name}"
            log.warning("%s got their agent's on_error. The first: %s", counts, crashed[0].error)
        if self._lacks_token_values(groups):
            return (
                f"no sample of {batch_name} has a reward for each token, nor of the two batches before. "
                "With rollout.group_size 1, nothing else can be trained on. Raise it, and start again with --fresh"
            )
        is_empty = all(score.status == "skipped" for score in scores)
        self._empty_batches = self._empty_batches + 1 if is_empty else 0
        if is_empty:
            summary = f"every reward returned None for every sample of {batch_name}"
            if self._empty_batches == _EMPTY_BATCHES_IN_A_ROW:
                return f"{summary}, as for the two batches before. Is a `return` missing?\n{_ADVICE}"
            log.warning("%s", summary)
        elif failed:
            summary = f"{len(failed)} of the {len(scores)} samples of {batch_name} failed. The first: {failed[0].error}"
            if is_typical and self.are_too_many(groups):
                return f"{summary}\n{failed[0].traceback or ''}That is more than trainer.max_failed. {_ADVICE}"
            log.warning("%s", summary)
        return None

    def _lacks_token_values(self, groups: Sequence[Group]) -> bool:
        """Returns whether this batch ends a series in which groups of one sample have nothing to train on."""
        if any(len(group) > 1 or group[0].trajectory.meta.kind != "train" for group in groups):
            return False
        has_none = all(score.status == "scored" and not has_token_values(score) for [(_, score)] in groups)
        self._batches_without_token_values = self._batches_without_token_values + 1 if has_none else 0
        return self._batches_without_token_values == _EMPTY_BATCHES_IN_A_ROW


def _failed_in(group: Group) -> int:
    return sum(score.status == "failed" for _, score in group)
