"""The producer role, which sends prompts to the agent workers."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from infra.coordination.agreement import check_agreement, check_data
from infra.coordination.progress import follow_progress
from infra.messages.codec import encode
from infra.messages.large_values import take_out
from infra.messages.types import Progress, Prompt, Row, SampleMeta
from infra.settings.config import Config
from infra.streams.broker import Broker, as_script_args
from infra.streams.large_store import field_of
from producers.data.unrewarded import UnrewardedRows
from producers.index.building import OnProgress
from producers.sources import JoinedRows, check_agents, check_names, digest_of, order_of, read_sources

log = logging.getLogger(__name__)

_PROMPTS_PER_CALL = 256
_BYTES_PER_CALL = 2**20


class Producer:
    """The role that reads a run's data, and appends each prompt to the stream `prompts` once the trainer admits it."""

    def __init__(
        self,
        config: Config,
        *,
        needs_ground_truth: bool = False,
        on_progress: OnProgress = lambda work, share: None,
        processes: int = 1,
    ) -> None:
        """Check all the data, or find that it has been checked. Bad rows are reported before the tokenizer is loaded.

        Up to `processes` helpers measure the prompts of a large source.
        """
        self._config = config
        train = read_sources(config.data.trained_on, config, on_progress, needs_ground_truth=needs_ground_truth)
        held_out = read_sources(config.data.eval, config, on_progress, needs_ground_truth=needs_ground_truth)
        check_names([*train, *held_out], config)
        check_agents([*train, *held_out], config)
        self.unrewarded = UnrewardedRows(config)
        for index in (each.row_index for each in (*train, *held_out)):
            for kind in index.kinds:
                self.unrewarded.add(index.place(kind.first), kind.data_source, kind.rows)

        # These imports load transformers, which takes seconds.
        from infra.models.chat import PromptEncoder
        from infra.models.support import check_run
        from producers.lengths.limit import within_limit

        check_run(config.model.name, config.rollout, config.trainer.lora if config.settings.trainer else None)
        encoder = PromptEncoder(config.model.name, config.rollout)
        self.train = JoinedRows(within_limit(train, encoder, config, on_progress, processes))
        self.held_out = JoinedRows(within_limit(held_out, encoder, config, on_progress, processes))
        self.order = order_of(self.train.sources, config)
        self.digest = digest_of(self.train.sources, self.order, config)

    async def serve(self, broker: Broker) -> None:
        """Follow the trainer's progress, and send the prompts that it admits, until cancelled."""
        log.info("%d prompts to train on, and %d to evaluate on", len(self.train), len(self.held_out))
        if problem := self.unrewarded.describe():
            log.warning("%s", problem)
        async for progress in follow_progress(broker):
            await check_data(broker, self.digest)
            if progress.admit_until:
                await check_agreement(broker, self._config, ["trainer.groups_per_step", "rollout.group_size"])
            if progress.phase == "eval":
                await check_agreement(broker, self._config, ["data.eval"])
                prefix = f"{progress.policy_version}:"
                numbers = range(len(self.held_out))
                await _append(broker, "evaluated", prefix, numbers, partial(self._eval_prompt, progress))
            used_until = progress.used_until or progress.policy_version * self._config.trainer.groups_per_step
            unused = [*progress.stragglers, *range(used_until, progress.admit_until)]
            await _append(broker, "admitted", "", unused, partial(self._train_prompt, progress))

    def _train_prompt(self, progress: Progress, number: int) -> Prompt:
        config = self._config
        meta = SampleMeta(
            id=f"train-{number}",
            group=f"train-{number}",
            kind="train",
            number=number,
            size=config.rollout.group_size,
            step=max(0, number - progress.dropped) // config.trainer.groups_per_step + 1,
            policy_version=progress.policy_version,
        )
        return Prompt(meta=meta, row=self.train[self.order.row_of(number)])

    def _eval_prompt(self, progress: Progress, number: int) -> Prompt:
        step = progress.policy_version
        name = f"eval-{step}-{number}"
        meta = SampleMeta(
            id=name,
            group=name,
            kind="eval",
            number=number,
            size=self._config.trainer.eval_samples,
            total=len(self.held_out),
            step=step,
            policy_version=step,
        )
        return Prompt(meta=meta, row=self.held_out[number])


async def _append(
    broker: Broker, field: str, prefix: str, numbers: Sequence[int], prompt: Callable[[int], Prompt]
) -> None:
    """Append the prompts with the given ascending `numbers` that have not been sent yet.

    `field` of the Redis hash `state` holds the position: `prefix`, then the next number to send. A position with
    another prefix, such as an earlier evaluation's, counts as 0. One atomic call appends the prompts and moves the
    position, so each prompt is sent once, however many producers there are.
    """
    keys = broker.keys
    while True:
        position = (await broker.call("HGET", keys.state, field) or b"").decode()
        start = int(position.removeprefix(prefix)) if position and position.startswith(prefix) else 0
        if not (unsent := numbers[bisect_left(numbers, start) :][:_PROMPTS_PER_CALL]):
            return
        entries: list[Any] = []
        size = 0
        for number in unsent:
            entries += (arguments := _script_arguments(prompt(number)))
            size += sum(len(argument) for argument in arguments if isinstance(argument, bytes))
            if size >= _BYTES_PER_CALL:
                break
        args = [field, position, f"{prefix}{number + 1}", 0, *entries]
        if await broker.script("append", [keys.prompts, keys.state, keys.large_values], args) < 0:
            return  # Redis has lost the run. The trainer will set it up again, and publish new progress.


def _script_arguments(prompt: Prompt) -> list[Any]:
    """Return one prompt as `append.lua` takes it: its entry, and then the large values that were taken out of it."""
    row, values = take_out(prompt.row.fields())
    if values is None:
        return [*as_script_args(encode(prompt)), "", ""]
    meta = replace(prompt.meta, large=values.digest)
    return [*as_script_args(encode(Prompt(meta=meta, row=Row(**row)))), field_of(meta), values.packed]
