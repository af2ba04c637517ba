"""The agent worker: it answers each prompt with the samples that its group lacks, on the newest weights."""

import asyncio
import contextlib
import logging
import math
from functools import partial

from agent_workers.single_turn import SingleTurn
from agent_workers.transformers_backend import TransformersBackend
from infra.errors import RunError
from infra.messages.codec import decode, encode
from infra.messages.types import Prompt, Ticket, Trajectory
from infra.models.chat import PromptEncoder
from infra.models.loading import CPU, best_device, compute_dtype, load_model, move_model
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.settings.fixed import SAMPLING
from infra.streams.agreement import check_agreement
from infra.streams.broker import Broker
from infra.streams.consume import Handler, consume
from infra.streams.consumer import Consumer, Entry, Output
from infra.streams.keys import AGENTS
from infra.streams.progress import follow_progress, latest_progress
from infra.streams.turns import GENERATE, TurnTaker
from infra.tasks import compute, race

log = logging.getLogger(__name__)

_MUST_AGREE = ("scoring.mode", *(f"rollout.{key}" for key in SAMPLING))


class AgentWorker:
    def __init__(self, config: Config, broker: Broker) -> None:
        """Loads the model."""
        self._config, self._broker = config, broker
        self._consumer = Consumer(broker, broker.keys.prompts, AGENTS)
        self._weights = ""
        self._left_to_evaluate = 0
        device = best_device()
        encoder = PromptEncoder(config.model.name, config.rollout)
        model = load_model(config.model.name, CPU if config.mode.colocate else device, compute_dtype(device))

        async def move(on_device: bool) -> None:
            await compute(move_model, model, device if on_device else CPU)

        self._turns = TurnTaker(broker, GENERATE, move) if config.mode.colocate else None
        self._backend = TransformersBackend(model, encoder.tokenizer, config.rollout)
        self._loop = SingleTurn(self._backend, encoder, config.rollout, config.seed)
        log.info("sampling from %s on %s", config.model.name, device)

    async def serve(self, stop: asyncio.Event) -> None:
        handler = Handler(self._room, partial(decode, Prompt), self._generate, self._give_up)
        await race(consume(self._consumer, handler, stop), *([self._turns.serve()] if self._turns else []))

    def _room(self, held: int) -> int:
        """One batch at a time, and no more of a step than this worker's share."""
        rollout = self._config.rollout
        if held:
            return 0
        if self._left_to_evaluate > 0:
            return min(self._left_to_evaluate, rollout.batch_size)
        share = math.ceil(self._config.trainer.groups_per_step / rollout.workers)
        return max(1, min(share, rollout.batch_size // rollout.group_size))

    async def _generate(self, batch: list[tuple[Entry, Prompt]]) -> None:
        last = batch[-1][1].ticket
        self._left_to_evaluate = last.total - last.number - 1
        version = await self._take_up_weights(max(prompt.ticket.policy_version for _, prompt in batch))
        lacking = [(e, p, index) for e, p in batch for index in range(p.ticket.size) if index not in e.published]
        endings = self._loop.run([(p.ticket.for_sample(index, version), p.row) for _, p, index in lacking])
        async with self._turns.device() if self._turns else contextlib.nullcontext():
            while ended := await compute(next, endings, None):
                for place, trajectory in ended:
                    entry, prompt, _ = lacking[place]
                    self._consumer.finish(entry.id, [self._output(trajectory)], parts=prompt.ticket.size)

    def _give_up(self, ticket: Ticket, reason: str) -> list[Output]:
        tickets = (ticket.for_sample(index, ticket.policy_version) for index in range(ticket.size))
        return [self._output(Trajectory.failed(sample, reason)) for sample in tickets]

    def _output(self, trajectory: Trajectory) -> Output:
        return Output(self._broker.keys.trajectories, encode(trajectory), part=trajectory.ticket.index)

    async def _take_up_weights(self, at_least: int) -> int:
        """Load the newest weights, waiting until they are of version `at_least`, and return their version."""
        broker = self._broker
        async for progress in follow_progress(broker):
            if progress.policy_version < at_least or not progress.weights:
                continue
            folder = OutputFolder(self._config.output).weights / progress.weights
            try:
                if progress.weights != self._weights:
                    await check_agreement(broker, self._config, _MUST_AGREE)
                    await compute(self._backend.load, folder)
            except FileNotFoundError as error:
                if await broker.call("EXISTS", broker.keys.lease) and await latest_progress(broker) == progress:
                    raise RunError(f"there are no weights in {folder}. The trainer must share that folder") from error
            else:
                self._weights = progress.weights
                return progress.policy_version
        raise AssertionError("progress is followed for ever")
