"""The queue of offline jobs. A job names no code: only its kind, and a step or rewards of the worker's config."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import redis
from redis.exceptions import RedisError
from rq import Queue, Worker
from rq.exceptions import NoSuchJobError
from rq.job import Job, JobStatus
from rq.serializers import JSONSerializer

from infra.errors import InputError, RunError
from infra.messages.codec import decode
from infra.messages.types import Progress
from infra.processes import die_with, python_module
from infra.settings.config import Config
from infra.settings.load import load_config
from infra.streams.address import Address
from infra.streams.causes import is_outage
from infra.streams.keys import Keys
from rewardstream.launcher.server import find_redis
from rewardstream.score import SOME_FAILED

EVAL, RESCORE = "rewardstream.eval", "rewardstream.rescore"
_KEPT_SECONDS = 30 * 24 * 3600
_IDLE_SECONDS, _LIVE_TTL = 2, 50


class _OwnJob(Job):
    """RQ would import whatever an entry in Redis names."""

    config: ClassVar[tuple[Path, Sequence[str]]]

    @property
    def func(self) -> Any:
        if self.func_name not in (EVAL, RESCORE):
            raise InputError(f"{self.func_name!r} is not a job of ours")
        return partial(_perform, *self.config, self.func_name)

    def restore(self, raw_data: Any) -> Any:
        hooks = (b"callback", b"webhook")
        return super().restore(
            {key: value for key, value in raw_data.items() if not any(hook in key for hook in hooks)}
        )


class _JobWorker(Worker):
    is_done: Any = staticmethod(lambda: False)

    @property
    def is_told_to_stop(self) -> bool:
        return bool(self._stop_requested or self._shutdown_requested_date)

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        """With no job, RQ ends the worker."""
        while not (found := super().dequeue_job_and_maintain_ttl(timeout, _IDLE_SECONDS)) and not self.is_done():
            pass
        return found


class Jobs:
    """Every method blocks, and raises RedisError while Redis is away."""

    def __init__(self, config: Config) -> None:
        """Raises InputError if the run has no Redis that RQ can use."""
        if (address := Address.parse(find_redis(config))).kind == "cluster":
            raise InputError("RQ does not work on a Redis Cluster. `eval` and `rescore` work without it")
        self._config, self._redis = config, address.connect(redis, protocol=2, socket_timeout=30)
        self._queue = Queue(f"rewardstream-{config.run}", self._redis, job_class=_OwnJob, serializer=JSONSerializer)

    def has_a_worker(self) -> bool:
        """One that was killed stays registered for a minute. A live one keeps its key's time to live above that."""
        workers = Worker.all(queue=self._queue, job_class=_OwnJob, serializer=JSONSerializer)
        return any(self._redis.ttl(worker.key) > _LIVE_TTL for worker in workers)

    def remove(self, job_id: str) -> None:
        _OwnJob.fetch(job_id, self._redis, JSONSerializer).delete()

    def add(self, kind: str, argument: int | Sequence[str]) -> str:
        kept = {"result_ttl": _KEPT_SECONDS, "failure_ttl": _KEPT_SECONDS}
        return self._queue.enqueue(kind, argument, job_timeout=-1, **kept).id

    def describe(self, job_id: str) -> dict[str, Any]:
        try:
            job = _OwnJob.fetch(job_id, self._redis, JSONSerializer)
        except (NoSuchJobError, ValueError):
            raise InputError(f"there is no job {job_id}. `rewardstream jobs list` shows the ids") from None
        status = job.get_status(refresh=False)  # once, or a job that ends just now would lack its result
        result = job.latest_result() if status in (JobStatus.FINISHED, JobStatus.FAILED) else None
        error = result and result.exc_string and result.exc_string.rpartition("Error: ")[2].strip()
        kind = str(job.func_name).removeprefix("rewardstream.")
        outcome = {"result": result and result.return_value, "error": error}
        return {"id": job.id, "kind": kind, "arguments": list(job.args), "status": status.value, **outcome}

    def all(self) -> Iterator[dict[str, Any]]:
        queue = self._queue
        registries = queue.finished_job_registry, queue.failed_job_registry, queue.started_job_registry, queue
        for job_id in dict.fromkeys(job_id for registry in registries for job_id in registry.get_job_ids()):
            if _OwnJob.exists(job_id, self._redis):
                yield self.describe(job_id)

    def retry(self, ids: Sequence[str]) -> int:
        """Queue these failed jobs again, or all."""
        self._queue.started_job_registry.cleanup()  # which fails those of dead workers
        failed = (registry := self._queue.failed_job_registry).get_job_ids()
        if unknown := set(ids).difference(failed):
            raise InputError(f"there is no failed job {min(unknown)}. `rewardstream jobs list` shows the ids")
        for job_id in ids or failed:
            registry.requeue(job_id)
        return len(ids or failed)

    def work(self, path: Path, overrides: Sequence[str], *, until_done: bool) -> None:
        """On SIGTERM it finishes the job under way. An outage of Redis is a pause."""
        _OwnJob.config = path, overrides
        options: dict[str, Any] = {"job_class": _OwnJob, "serializer": JSONSerializer, "job_monitoring_interval": 5}
        while True:
            for number in (signal.SIGINT, signal.SIGTERM):  # until RQ has its own handlers, there is no job to finish
                signal.signal(number, lambda *_: os._exit(0))
            worker = None
            try:
                worker = _JobWorker([self._queue], connection=self._redis, worker_ttl=20, **options)
                if until_done:
                    worker.is_done = self._is_done
                worker.work(logging_level="WARNING")  # which also returns at an error of Redis
                if worker.is_told_to_stop or worker.is_done():
                    return
            except RedisError as error:
                if not is_outage(error):
                    raise
                if worker and worker.is_told_to_stop:
                    return
                if worker and worker.pubsub_thread:  # RQ stops it only after a last write
                    worker.pubsub_thread.stop()
            self._redis.connection_pool.disconnect(inuse_connections=False)  # they may lead to a former master
            time.sleep(_IDLE_SECONDS)

    def _is_done(self) -> bool:
        newest = self._redis.xrevrange(Keys(self._config.run).progress, count=1)
        progress = decode(Progress, newest[0][1]) if newest else Progress(policy_version=0)
        return (
            progress.phase == "done" and progress.policy_version >= self._config.trainer.steps and not self._queue.count
        )


def has_a_job_worker(config: Config) -> bool:
    try:
        return Jobs(config).has_a_worker()
    except (InputError, RedisError):
        return False


def _perform(path: Path, overrides: Sequence[str], kind: str, argument: Any) -> Any:
    """In a process of its own, which reads the config anew, and frees the GPU when it ends."""
    if kind == EVAL:
        options = ["eval", "--checkpoint", str(int(argument))]
    elif unknown := [name for name in argument if name not in load_config(path, overrides).settings.rewards]:
        raise InputError(f"the job worker's config has no reward {unknown[0]!r}")
    else:
        options = ["rescore", *(f"--reward={name}" for name in argument)]
    command = [*python_module("rewardstream"), *options, "--here", "--", str(path), *overrides]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", preexec_fn=die_with(os.getpid()))
    print(done.stderr, end="", file=sys.stderr, flush=True)
    if done.returncode not in (0, SOME_FAILED):
        raise RunError(done.stderr[-4000:].rpartition("error: ")[2] or f"it ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])
