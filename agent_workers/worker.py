"""The agent worker, which runs a rollout for each sample of each prompt, and publishes each trajectory when it ends."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence

from agent_workers.generation import Backend, BackendContext, Completion, GenerationRequest
from agent_workers.large_rows import whole_row, with_placeholders
from agent_workers.publications import Publications
from agent_workers.replies.reader import ReplyReader
from agent_workers.replies.report import thought_warnings
from agent_workers.rollout import RolloutRunner
from infra import usercode
from infra.coordination.heartbeat import GENERATING, WorkerReport, live_workers, send_heartbeats
from infra.coordination.outages import OutageNotices
from infra.messages.codec import Fields, decode, encode
from infra.messages.large_values import LargeValues
from infra.messages.types import Prompt, Row, SampleMeta, Trajectory
from infra.models.chat import PromptEncoder
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.consume import EntryHandler, consume
from infra.streams.consumer import Consumer, Entry, OutputEntry
from infra.streams.keys import AGENTS
from infra.streams.large_store import LargeValueReader
from infra.streams.meter import WorkTotals
from infra.tasks import gather_or_cancel, race, run_blocking

log = logging.getLogger(__name__)

_COUNT_WORKERS_SECONDS = 1.0


class AgentWorker:
    """A consumer of the prompt stream, which writes to the trajectory stream. Call `start`, and then `serve`."""

    _backend: Backend

    def __init__(self, config: Config, broker: Broker, search: Sequence[str] = ()) -> None:
        """Load the tokenizer and the agents. `search` lists the folders in which the agents' modules may be."""
        self._config = config
        self._broker = broker
        self._consumer = Consumer(broker, broker.keys.prompts, AGENTS)
        self._outages = OutageNotices(broker, broker.keys.agents_waiting)
        self._encoder = PromptEncoder(config.model.name, config.rollout)
        for warning in thought_warnings(ReplyReader(self._encoder.template), config.rollout.max_new_tokens):
            log.warning("%s", warning)
        self._runner = RolloutRunner(config, broker, self._encoder, search, self._outages.note)
        self._publications = Publications(config, broker, self._outages.note)
        self._large_values = LargeValueReader(broker)
        self._rollout_slots = asyncio.Semaphore(config.rollout.concurrency)
        self._evaluation_prompts_left = 0
        self._evaluation_group_size = 1
        self._finished = 0
        self._failed = 0
        self._rollout_seconds = self._sampling_seconds = 0.0
        self._live_workers = 1

    async def start(self) -> None:
        """Import and start the backend that `rollout.backend` names."""
        await self._publications.check()
        backend_class: type[Backend] = await run_blocking(usercode.load, self._config.rollout.traits.implementation)
        context = BackendContext(self._config, self._broker, self._encoder, self._publications, self._outages.note)
        self._backend = await backend_class.start(context)

    async def serve(self, stop: asyncio.Event) -> None:
        """Answer prompts until `stop` is set."""
        handler = EntryHandler(self._room, self._decode, self._generate, self._give_up)
        identity = WorkerReport(name=self._consumer.name, stage=GENERATING)
        await race(self._count_workers(), stop.wait())  # The first read must take only this worker's share.
        await race(
            consume(self._consumer, handler, stop),
            self._backend.serve(),
            self._runner.serve(),
            self._publications.follow(),
            self._outages.announce(),
            send_heartbeats(self._broker, identity, self._totals),
            self._keep_counting_workers(),
        )

    def _totals(self) -> WorkTotals:
        totals = self._consumer.meter.totals(self._finished, self._failed)
        return totals._replace(rollouts=self._rollout_seconds, sampling=self._sampling_seconds)

    async def _count_workers(self) -> None:
        """Count the run's agent workers. This worker is included even if it has sent no heartbeat yet."""
        names = {report.name for report in await live_workers(self._broker) if report.stage == GENERATING}
        self._live_workers = len(names | {self._consumer.name})

    async def _keep_counting_workers(self) -> None:
        """Keep count of the run's agent workers until cancelled, so that one that joins later gets its share."""
        while True:
            await asyncio.sleep(_COUNT_WORKERS_SECONDS)
            await self._count_workers()

    def _room(self, held: int) -> int:
        """Return how many more prompts to take, given that the worker has `held` unfinished prompts.

        A worker takes no more than its share of the admitted prompts, so that the other workers have work too.
        """
        rollout, trainer = self._config.rollout, self._config.trainer
        # Without continuous batching, one batch keeps the backend busy. Agent loops are the exception, because they ask
        # for their replies at different times.
        one_batch_at_a_time = not self._backend.has_continuous_batching and not self._config.settings.agents
        if one_batch_at_a_time and held:
            return 0
        samples = min(rollout.batch_size, rollout.concurrency) if one_batch_at_a_time else rollout.concurrency
        if self._evaluation_prompts_left > 0:
            return min(self._evaluation_prompts_left, max(1, samples // self._evaluation_group_size) - held)
        steps = 1 if one_batch_at_a_time else trainer.steps_ahead + 1
        share = math.ceil(steps * trainer.groups_per_step / max(rollout.workers, self._live_workers))
        return max(1, min(share, samples // rollout.group_size)) - held

    def _decode(self, fields: Fields) -> Prompt:
        """Decode a prompt, and note how many prompts of its evaluation are still to come."""
        prompt = decode(Prompt, fields)
        self._evaluation_prompts_left = prompt.meta.total - prompt.meta.number - 1
        self._evaluation_group_size = prompt.meta.size
        return prompt

    async def _generate(self, prompts: list[tuple[Entry, Prompt]]) -> None:
        """Run the rollouts that the prompts' groups lack. An earlier worker may have published the others."""
        found = await self._large_values.read(prompt.meta for _, prompt in prompts)
        groups = [self._run_group(entry, prompt, found.get(prompt.meta.large)) for entry, prompt in prompts]
        del found  # A group's values are freed when that group ends, and need not wait for the slowest group.
        await gather_or_cancel(*groups)

    async def _run_group(self, entry: Entry, prompt: Prompt, values: LargeValues | None) -> None:
        try:
            row = whole_row(prompt, values)
        except ValueError as error:  # As a rule, the prompt is a duplicate, and the trainer is done with its group.
            self._consumer.finish(entry.id, self._give_up(prompt.meta, str(error)))
            return
        indexes = (index for index in range(prompt.meta.size) if index not in entry.published)
        await gather_or_cancel(*(self._run_rollout(entry, prompt, index, row, values) for index in indexes))

    async def _run_rollout(
        self, entry: Entry, prompt: Prompt, index: int, row: Row, values: LargeValues | None
    ) -> None:
        meta = prompt.meta.for_sample(index, prompt.meta.policy_version)
        async with self._rollout_slots:
            began = time.monotonic()
            trajectory = await self._runner.run(meta, row, self._sample)
            self._rollout_seconds += time.monotonic() - began
        if values:
            trajectory = with_placeholders(trajectory, prompt.row, values)
        self._consumer.finish(entry.id, [self._output(trajectory)], parts=meta.size)

    async def _sample(self, request: GenerationRequest) -> Completion:
        began = time.monotonic()
        completion = await self._backend.generate(request)
        self._sampling_seconds += time.monotonic() - began
        return completion

    def _give_up(self, meta: SampleMeta, reason: str) -> list[OutputEntry]:
        """Return a failed trajectory for each sample of a prompt that cannot be answered."""
        metas = (meta.for_sample(index, meta.policy_version) for index in range(meta.size))
        return [self._output(Trajectory.failed(sample, reason)) for sample in metas]

    def _output(self, trajectory: Trajectory) -> OutputEntry:
        """Count a trajectory, and return its entry for the trajectory stream."""
        self._finished += 1
        self._failed += trajectory.status == "failed"
        return OutputEntry(self._broker.keys.trajectories, encode(trajectory), part=trajectory.meta.index)
