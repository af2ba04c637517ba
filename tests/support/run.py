"""Training runs inside the test's own process, on a real Redis.

A run of `rewardstream run` spends most of its time importing torch in each role. These runs take a second or two
instead, and can stop at an exact step. Tests about processes, signals or the command line use `Commands`.
"""

import asyncio
import contextlib
import os
import zlib
from unittest import mock

from agent_workers.worker import AgentWorker
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.streams.keys import Keys
from infra.tasks import StopSignal, gather_or_cancel, race
from producers.producer import Producer
from reward_workers.worker import RewardWorker
from tests.support.files import read_jsonl, step_lines, write_jsonl, write_project
from trainer.control.checkpointer import Checkpointer
from trainer.engine.engine import start_engine
from trainer.start import train


async def run_roles(config, after_step=None, before_scoring=None, worker_config=None):
    """Run the producer, an agent worker, a reward worker for each pool and the trainer, until the trainer ends.

    `after_step(step)` is awaited after each checkpoint, and stops the run as SIGTERM would if it returns true. The
    trainer waits for it, and so for each checkpoint, which it would otherwise not do.
    The reward workers do not start until `before_scoring()` has returned. `worker_config` is the agent worker's, if
    that differs.
    """
    stop, trainer_ended = StopSignal(), asyncio.Event()

    async def on_checkpoint(step):
        if after_step and await after_step(step):
            stop.set()

    async def run_trainer():
        in_step = _checkpoints_in_step() if after_step else contextlib.nullcontext()
        with mock.patch.dict(os.environ), in_step:  # start_engine sets the variables of torch.distributed
            async with start_engine(1) as engine:
                await train(config, broker, engine, stop, on_checkpoint)
        trainer_ended.set()

    async def run_agent_worker():
        worker = AgentWorker(worker_config or config, broker, config.search)
        await worker.start()
        await worker.serve(trainer_ended)

    async def run_reward_worker(pool):
        worker = RewardWorker(config, pool, broker, config.search)
        try:
            await worker.start()
            await worker.serve(trainer_ended)
        finally:
            await worker.close()

    async def run_reward_workers():
        if before_scoring:
            await before_scoring()
        await gather_or_cancel(*map(run_reward_worker, config.pools))

    producer = Producer(config)
    async with Broker(config.redis.url.get_secret_value(), config.run) as broker:
        await broker.create_groups(broker.keys.training_groups(config.pools))
        await race(gather_or_cancel(run_trainer(), run_agent_worker(), run_reward_workers()), producer.serve(broker))


def _checkpoints_in_step():
    """Make the training loop wait for each checkpoint that it has begun."""
    save_if_due = Checkpointer.save_if_due

    async def save_and_wait(checkpointer, *args):
        await save_if_due(checkpointer, *args)
        await checkpointer.wait_until_saved()

    return mock.patch.object(Checkpointer, "save_if_due", save_and_wait)


def run_in_process(config_path, server, *overrides):
    """Train as `rewardstream run CONFIG OVERRIDES` does, on the Redis `server`.

    The run is named after the config's path, so a second call with the same path resumes the run.
    """
    name = f"test-{zlib.crc32(bytes(config_path)):x}"
    asyncio.run(run_roles(load_config(config_path, [f"run={name}", f"redis.url={server.url}", *overrides])))


class InProcessRun:
    """A small training run in `folder`, which a test configures, trains and then inspects."""

    def __init__(self, folder, model, server, name):
        self.folder = folder
        self.model = model
        self.server = server
        self.name = name
        self.keys = Keys(name)

    def configure(self, rows, *overrides, **sections):
        """Write the project of `write_project`, with `rows` as its data and a checkpoint after every step.

        A row is a dictionary of columns, or a number that becomes the column `row`.
        """
        sections = {"redis": {"url": self.server.url}, "data": {"train": "train.jsonl"}} | sections
        path = write_project(self.folder, self.model, run=self.name, **sections)
        rows = [{"prompt": "a?"} | (row if isinstance(row, dict) else {"row": row}) for row in rows]
        write_jsonl(self.folder / "train.jsonl", rows)
        self.config = load_config(path, ["trainer.checkpoint_every=1", *overrides])

    async def train(self, after_step=None, before_scoring=None):
        """Start or resume the run. `run_roles` describes the arguments."""
        await run_roles(self.config, after_step, before_scoring)

    def added(self, stream):
        """Return the number of entries that were ever added to a stream."""
        return self.server.client.xinfo_stream(stream)["entries-added"]

    def stored_keys(self):
        """Return all of the run's keys in Redis."""
        return self.server.client.keys(f"rs:{{{self.name}}}:*")

    def archive(self, step):
        """Return the archived samples of a step."""
        return read_jsonl(self.folder / f"out/archive/{step:06d}.jsonl")

    def rows_by_step(self):
        """Return, for each step, the numbers of the rows that it trained on. A group has four samples."""
        return [[row["extra"]["row"] for row in self.archive(line["step"])[::4]] for line in step_lines(self.folder)]
