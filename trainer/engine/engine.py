"""The training loop's interface to the model. The loop runs on rank 0, and every other rank repeats its calls."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

from infra.errors import InputError, RunError
from infra.processes import describe_exit, kill_group, python_module, spawn
from infra.settings.schema import TrainerSettings
from infra.tasks import race, run_blocking
from trainer.batches.samples import TrainingGroup
from trainer.engine.parallel.environment import rank_environment, under_torchrun
from trainer.engine.settings import EngineSettings, for_other_ranks

# These modules import torch, which takes seconds. They are imported off the event loop, when they are first needed.
if TYPE_CHECKING:
    from trainer.engine.learner import UpdateResult
    from trainer.engine.model import TrainedModel
    from trainer.engine.parallel.ranks import Ranks
    from trainer.engine.weights.writer import WeightsCopy

P = ParamSpec("P")
T = TypeVar("T")


class Engine:
    """The model on all its ranks. Each method calls the method of `TrainedModel` with the same name, on every rank."""

    _model: "TrainedModel"

    def __init__(self, followers: list[asyncio.subprocess.Process]) -> None:
        """`followers` are the processes of the other ranks, if this process has started them."""
        self._followers = followers
        self._ranks: Ranks | None = None

    async def connect(self) -> "Ranks":
        """Waits until all ranks have found each other, and returns the connection."""

        def connect() -> "Ranks":
            from trainer.engine.parallel.ranks import Ranks

            return Ranks()

        self._ranks = self._ranks or await run_blocking(connect)
        return self._ranks

    async def load(self, settings: EngineSettings) -> None:
        """Load the model on every rank. This must be called once, before the methods below."""
        ranks = await self.connect()

        def load() -> "TrainedModel":
            from trainer.engine.model import TrainedModel

            return TrainedModel(ranks.broadcast(settings), ranks)

        self._model = await run_blocking(load)

    async def update(
        self, step: int, groups: list[TrainingGroup], settings: TrainerSettings, max_new_tokens: int
    ) -> "UpdateResult":
        return await self._on_all_ranks(self._model.update, step, groups, for_other_ranks(settings), max_new_tokens)

    async def copy_weights(self) -> "WeightsCopy | None":
        return await self._on_all_ranks(self._model.copy_weights)

    async def move(self, *, on_device: bool) -> None:
        await self._on_all_ranks(self._model.move, on_device)

    async def begin_checkpoint(self, folder: Path, *, copy: bool) -> Awaitable[None]:
        return asyncio.wrap_future(await self._on_all_ranks(self._model.begin_checkpoint, folder, copy=copy))

    async def save_final(self, folder: Path) -> None:
        await self._on_all_ranks(self._model.save_final, folder)

    async def failure(self) -> None:
        """Waits until another rank's process exits, and raises RunError, so that rank 0 does not hang on that rank."""

        async def watch(rank: int, process: asyncio.subprocess.Process) -> None:
            status = await process.wait()
            if status == InputError.exit_status:
                await asyncio.sleep(1)  # Rank 0 is about to raise the same error, with its message.
            raise RunError(f"rank {rank} of the trainer {describe_exit(status)}. The same command resumes the run")

        await race(asyncio.Future(), *(watch(*follower) for follower in enumerate(self._followers, 1)))

    async def _on_all_ranks(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a method of the model here and on each follower, and returns this rank's result."""
        ranks = await self.connect()

        def call() -> T:
            ranks.broadcast((cast(MethodType, method).__func__, args, kwargs))
            return method(*args, **kwargs)

        return await run_blocking(call)


@contextlib.asynccontextmanager
async def start_engine(ranks: int) -> AsyncIterator[Engine]:
    """Yields the engine. Unless torchrun has started the other ranks, this starts them on this machine."""
    followers: list[asyncio.subprocess.Process] = []
    with tempfile.TemporaryDirectory(prefix="rewardstream-") as folder:
        try:
            if not under_torchrun():
                os.environ.update(rank_environment(0, max(1, ranks), folder))
                for rank in range(1, ranks):
                    variables = {**os.environ, **rank_environment(rank, ranks, folder)}
                    followers.append(await spawn(python_module("trainer.engine.follower"), env=variables))
            yield Engine(followers)
        finally:
            for process in followers:
                kill_group(process)
