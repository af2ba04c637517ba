"""The transformers backend, which gathers waiting requests into batches, and loads new weights between batches."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from agent_workers.backends.sampler import Sampler
from agent_workers.generation import BackendContext, Completion, GenerationRequest
from infra.coordination.device_sharing import GENERATE, SharedDevice
from infra.models.loading import CPU, best_device, compute_dtype, load_base, move_model, use_attention
from infra.models.pretrained import Pretrained
from infra.processes import give_back_free_memory
from infra.tasks import race, run_blocking
from infra.weights.tensors import load_published, published_dtype

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.002


class _QueuedRequest(NamedTuple):
    """A request that waits for a batch, with the future that its caller waits for."""

    request: GenerationRequest
    completion: asyncio.Future[Completion]


class LocalBackend:
    """A backend that runs a transformers model in the agent worker's own process."""

    has_continuous_batching = False

    def __init__(self, context: BackendContext) -> None:
        """Load the model. A starting adapter arrives with the first publication, which precedes any sampling."""
        config = context.config
        self._device = best_device()
        dtype = torch.promote_types(compute_dtype(self._device), published_dtype(config.rollout, self._device))
        self._model = load_base(Pretrained(config.model.name), dtype)
        use_attention(self._model, config.model.attention)
        self._model.to(CPU if config.mode.colocate else self._device)
        self._shared_device = SharedDevice(context.broker, GENERATE, self._move) if config.mode.colocate else None
        self._sampler = Sampler(self._model, context.encoder.tokenizer, config.rollout)
        self._batch_size = config.rollout.batch_size
        self._publications = context.publications
        self._loaded_publication_id = ""
        self._queue: list[_QueuedRequest] = []
        self._request_arrived = asyncio.Event()
        log.info("sampling from %s on %s", config.model.name, self._device)

    @classmethod
    async def start(cls, context: BackendContext) -> Self:
        return await run_blocking(cls, context)

    async def serve(self) -> None:
        sharing = [self._shared_device.serve()] if self._shared_device else []
        await race(self._generate_batches(), *sharing)

    async def generate(self, request: GenerationRequest) -> Completion:
        await self._publications.wait_for_version(request.policy_version)
        queued = _QueuedRequest(request, asyncio.get_running_loop().create_future())
        self._queue.append(queued)
        self._request_arrived.set()
        return await queued.completion

    async def _generate_batches(self) -> None:
        """Start a batch whenever the queue is full, or requests have stopped arriving."""
        while True:
            await self._request_arrived.wait()
            while self._request_arrived.is_set() and len(self._queue) < self._batch_size:
                self._request_arrived.clear()
                await asyncio.sleep(_GATHER_SECONDS)
            self._request_arrived.clear()
            if batch := self._take_batch():
                await self._generate_batch(batch)
            if self._queue:
                self._request_arrived.set()
            else:
                give_back_free_memory()

    def _take_batch(self) -> list[_QueuedRequest]:
        """Remove and return the most urgent requests. Requests whose callers were cancelled are dropped."""
        waiting = [queued for queued in self._queue if not queued.completion.done()]
        waiting.sort(key=lambda queued: queued.request.priority)
        self._queue = waiting[self._batch_size :]
        return waiting[: self._batch_size]

    async def _generate_batch(self, batch: list[_QueuedRequest]) -> None:
        requests = [queued.request for queued in batch]
        policy_version = await self._load_newest_weights(max(request.policy_version for request in requests))
        endings = self._sampler.generate(requests)
        async with self._shared_device.device() if self._shared_device else contextlib.nullcontext():
            while ended := await run_blocking(next, endings, None):
                for index, completion in ended:
                    if not batch[index].completion.done():
                        batch[index].completion.set_result(replace(completion, policy_version=policy_version))

    async def _load_newest_weights(self, oldest_version: int) -> int:
        """Load the newest publication, unless the model has it already, and return its policy version."""
        while True:
            progress = await self._publications.wait_for_version(oldest_version)
            if progress.weights == self._loaded_publication_id:
                return progress.policy_version
            try:
                async with self._publications.reading(progress) as folder:
                    await run_blocking(load_published, self._model, folder)
            except FileNotFoundError:
                await self._publications.check_missing_weights(progress)
                await self._publications.wait_for_change(progress)
            else:
                self._loaded_publication_id = progress.weights
                return progress.policy_version

    async def _move(self, on_device: bool) -> None:
        await run_blocking(move_model, self._model, self._device if on_device else CPU)
