"""Wraps a client's scoring as a reward function for verl or TRL."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

from infra.errors import InputError, RunError
from infra.messages.sample import Sample, text_of
from infra.terminal import printable
from rewardstream.scoring.score import Score

log = logging.getLogger(__name__)

OnFailure = float | Literal["raise"] | None
CanSend = Callable[[Any], bool]


def for_verl(
    ascore: Callable[[list[Sample]], Awaitable[list[Score]]], can_send: CanSend, on_failure: OnFailure
) -> Callable[..., Any]:
    """Return an async `compute_score` in verl's style, which scores one sample a call."""
    if on_failure is None:
        raise InputError('on_failure must be a number or "raise": verl needs a score for every sample')
    _check_on_failure(on_failure)

    async def compute_score(
        data_source: Any, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **_: Any
    ) -> dict[str, float]:
        extra = _sendable(extra_info or {}, can_send)
        source = None if data_source is None else str(data_source)
        sample = Sample(response=solution_str, ground_truth=ground_truth, data_source=source, extra=extra)
        [score] = await ascore([sample])
        # verl takes a batch's keys from its first sample, so every result must have the same keys.
        return {"score": _rewards([score], on_failure)[0] or 0.0, "failed": float(score.status == "failed")}

    return compute_score


def for_trl(
    score_all: Callable[[list[Sample]], list[Score]], can_send: CanSend, on_failure: OnFailure, truth_column: str
) -> Callable[..., list[float | None]]:
    """Return a reward function in TRL's style, which scores a batch a call."""
    _check_on_failure(on_failure)

    # TRL names the reward's metrics after this function.
    def rewardstream(prompts: Sequence[Any], completions: Sequence[Any], **given: Any) -> list[float | None]:
        columns = {
            name: values for name, values in given.items() if isinstance(values, list) and len(values) == len(prompts)
        }
        state = given.get("trainer_state")
        samples = []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = _sendable({name: values[index] for name, values in columns.items()}, can_send)
            is_chat = not isinstance(completion, str)
            source = row.pop("data_source", None)
            ids = row.get("completion_ids")
            sample = Sample(
                prompt=prompt,
                response=text_of(completion[-1]) if is_chat else completion,
                messages=[*prompt, *completion] if is_chat else [],
                ground_truth=row.get(truth_column),
                data_source=None if source is None else str(source),
                extra=row,
                token_count=None if ids is None else len(ids),
                step=None if state is None else state.global_step + 1,
            )
            samples.append(sample)
        scores = score_all(samples)
        if scores and (log_metric := given.get("log_metric")):
            log_metric("rewardstream/failed", sum(score.status == "failed" for score in scores) / len(scores))
        return _rewards(scores, on_failure)

    return rewardstream


def _check_on_failure(on_failure: OnFailure) -> None:
    is_number = isinstance(on_failure, int | float) and math.isfinite(on_failure)
    if not is_number and on_failure not in ("raise", None):
        raise InputError(f'on_failure must be a number, None or "raise", not {on_failure!r}')


def _rewards(scores: Sequence[Score], on_failure: OnFailure) -> list[float | None]:
    """Return each score's reward, with `on_failure` in place of a failure."""
    if not (failed := [score for score in scores if score.status == "failed"]):
        return [score.reward for score in scores]
    message = printable(f"{len(failed)} of {len(scores)} samples failed. The first: {failed[0].error}")
    if on_failure == "raise":
        raise RunError(message)
    log.warning("%s. They count as %s", message, on_failure)
    return [on_failure if score.status == "failed" else score.reward for score in scores]


def _sendable(values: Mapping[str, Any], can_send: CanSend) -> dict[str, Any]:
    """Return the values that can be sent to a worker. verl and TRL put other objects in rows too, such as images."""
    return {str(name): value for name, value in values.items() if can_send(value)}
