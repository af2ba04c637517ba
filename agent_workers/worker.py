"""The agent worker: it answers each prompt with the samples that its group lacks, on the newest weights."""

import asyncio
import logging
import math

from agent_workers.single_turn import SingleTurn
from agent_workers.transformers_backend import TransformersBackend
from infra.errors import RunError
from infra.messages.codec import Fields, decode, encode
from infra.messages.types import Prompt, Ticket, Trajectory
from infra.models.chat import PromptEncoder
from infra.models.loading import best_device, compute_dtype, load_model
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.consume import consume
from infra.streams.consumer import Consumer, Entry, Output
from infra.streams.keys import AGENTS
from infra.streams.progress import follow_progress, latest_progress
from infra.tasks import compute

log = logging.getLogger(__name__)


class AgentWorker:
    def __init__(self, config: Config, broker: Broker) -> None:
        """Loads the model."""
        self._config, self._broker = config, broker
        self._consumer = Consumer(broker, broker.keys.prompts, AGENTS)
        self._weights = ""
        self._left_to_evaluate = 0
        device = best_device()
        encoder = PromptEncoder(config.model.name, config.rollout)
        model = load_model(config.model.name, device, compute_dtype(device))
        self._backend = TransformersBackend(model, encoder.tokenizer, config.rollout)
        self._loop = SingleTurn(self._backend, encoder, config.rollout, config.seed)
        log.info("sampling from %s on %s", config.model.name, device)

    async def serve(self, stop: asyncio.Event) -> None:
        await consume(self._consumer, self, stop)

    def room(self, held: int) -> int:
        """One batch at a time, and no more of a step than this worker's share."""
        rollout = self._config.rollout
        if held:
            return 0
        if self._left_to_evaluate > 0:
            return min(self._left_to_evaluate, rollout.batch_size)
        share = math.ceil(self._config.trainer.groups_per_step / rollout.workers)
        return max(1, min(share, rollout.batch_size // rollout.group_size))

    def decode(self, fields: Fields) -> Prompt:
        return decode(Prompt, fields)

    async def handle(self, batch: list[tuple[Entry, Prompt]]) -> None:
        last = batch[-1][1].ticket
        self._left_to_evaluate = last.total - last.number - 1
        version = await self._take_up_weights(max(prompt.ticket.policy_version for _, prompt in batch))
        lacking = [(e, p, index) for e, p in batch for index in range(p.ticket.size) if index not in e.published]
        endings = self._loop.run([(p.ticket.for_sample(index, version), p.row) for _, p, index in lacking])
        while ended := await compute(next, endings, None):
            for place, trajectory in ended:
                entry, prompt, _ = lacking[place]
                self._consumer.finish(entry.id, [self._output(trajectory)], parts=prompt.ticket.size)

    def give_up(self, ticket: Ticket, reason: str) -> list[Output]:
        tickets = (ticket.for_sample(index, ticket.policy_version) for index in range(ticket.size))
        return [self._output(Trajectory.failed(sample, reason)) for sample in tickets]

    def _output(self, trajectory: Trajectory) -> Output:
        return Output(self._broker.keys.trajectories, encode(trajectory), part=trajectory.ticket.index)

    async def _take_up_weights(self, at_least: int) -> int:
        """Load the newest weights, waiting until they are of version `at_least`, and return their version."""
        async for progress in follow_progress(self._broker):
            if progress.policy_version < at_least or not progress.weights:
                continue
            folder = OutputFolder(self._config.output).weights / progress.weights
            try:
                if progress.weights != self._weights:
                    await compute(self._backend.load, folder)
            except FileNotFoundError as error:
                if await latest_progress(self._broker) == progress:
                    raise RunError(f"there are no weights in {folder}. The trainer must share that folder") from error
            else:
                self._weights = progress.weights
                return progress.policy_version
        raise AssertionError("progress is followed for ever")
