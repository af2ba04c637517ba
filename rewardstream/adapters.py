"""A client as the reward function of another trainer."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from infra.errors import InputError, RunError
from infra.messages.sample import Sample, text_of
from infra.messages.values import pack
from infra.terminal import printable

if TYPE_CHECKING:
    from rewardstream.client import Client, Score

log = logging.getLogger(__name__)

OnFailure = float | Literal["raise"] | None


def for_verl(client: "Client", on_failure: OnFailure) -> Callable[..., Any]:
    if on_failure is None:
        raise InputError('on_failure must be a number or "raise": verl needs a score for every sample')
    _check(on_failure)

    async def compute_score(
        data_source: Any, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **_: Any
    ) -> dict[str, float]:
        extra = _sendable(extra_info or {})
        source = None if data_source is None else str(data_source)
        sample = Sample(response=solution_str, ground_truth=ground_truth, data_source=source, extra=extra)
        [score] = await client.ascore([sample])
        # verl takes a batch's keys from its first sample, so every result has the same ones.
        return {"score": _values([score], on_failure)[0] or 0.0, "failed": float(score.status == "failed")}

    return compute_score


def for_trl(client: "Client", on_failure: OnFailure, truth_column: str) -> Callable[..., list[float | None]]:
    _check(on_failure)

    def rewardstream(prompts: Sequence[Any], completions: Sequence[Any], **given: Any) -> list[float | None]:
        columns = {
            name: values for name, values in given.items() if isinstance(values, list) and len(values) == len(prompts)
        }
        state, samples = given.get("trainer_state"), []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = _sendable({name: values[index] for name, values in columns.items()})
            is_chat = not isinstance(completion, str)
            source, ids = row.pop("data_source", None), row.get("completion_ids")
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
        scores = client.score(samples)
        if scores and (log_metric := given.get("log_metric")):
            log_metric("rewardstream/failed", sum(score.status == "failed" for score in scores) / len(scores))
        return _values(scores, on_failure)

    return rewardstream


def _check(on_failure: OnFailure) -> None:
    is_number = isinstance(on_failure, int | float) and math.isfinite(on_failure)
    if not is_number and on_failure not in ("raise", None):
        raise InputError(f'on_failure must be a number, None or "raise", not {on_failure!r}')


def _values(scores: Sequence["Score"], on_failure: OnFailure) -> list[float | None]:
    if not (failed := [score for score in scores if score.status == "failed"]):
        return [score.reward for score in scores]
    message = printable(f"{len(failed)} of {len(scores)} samples failed. The first: {failed[0].error}")
    if on_failure == "raise":
        raise RunError(message)
    log.warning("%s. They count as %s", message, on_failure)
    return [on_failure if score.status == "failed" else score.reward for score in scores]


def _sendable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Hosts put objects of their own among a row's columns, such as images. Those stay behind."""

    def can_be_sent(value: Any) -> bool:
        try:
            return bool(pack(value))
        except TypeError:
            return False

    return {str(name): value for name, value in values.items() if can_be_sent(value)}
