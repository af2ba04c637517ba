"""The RQ queue of offline jobs, and its worker.

A job cannot name code. It has only a kind, and either a step or the names of rewards in the job worker's config.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import redis
from redis.exceptions import RedisError
from rq import Queue, Worker
from rq.command import send_command
from rq.exceptions import InvalidJobOperation, NoSuchJobError
from rq.job import Job, JobStatus
from rq.serializers import JSONSerializer

from infra.errors import InputError, RunError
from infra.messages.codec import decode
from infra.messages.types import Progress
from infra.processes import die_with
from infra.settings.config import Config
from infra.settings.load import load_config
from infra.streams.address import Address
from infra.streams.causes import is_outage
from infra.streams.keys import Keys
from rewardstream.launcher.handover import CommandConfig, child_command, hand_over
from rewardstream.launcher.redis_server import find_redis
from rewardstream.scoring.command import SOME_FAILED

# The kinds of job. RQ stores them as function paths, but they are never imported.
EVAL = "rewardstream.eval"
RESCORE = "rewardstream.rescore"
_KEPT_SECONDS = 30 * 24 * 3600
_IDLE_SECONDS = 2
_LIVE_TTL_SECONDS = 50


class _RestrictedJob(Job):
    """An RQ job that can only be `eval` or `rescore`. A plain RQ job imports whatever its entry in Redis names."""

    worker_config: ClassVar[CommandConfig]

    @property
    def func(self) -> Any:
        if self.func_name not in (EVAL, RESCORE):
            raise InputError(f"{self.func_name!r} is not a job of ours")
        return partial(_perform, self.worker_config, self.func_name)

    def restore(self, raw_data: Any) -> Any:
        """Load the job without its callbacks and webhooks, which would name code or a URL to call."""
        hooks = (b"callback", b"webhook")
        return super().restore(
            {key: value for key, value in raw_data.items() if not any(hook in key for hook in hooks)}
        )


class _JobWorker(Worker):
    """An RQ worker that also exits when the queue is empty and `is_done` returns true."""

    is_done: Any = staticmethod(lambda: False)

    @property
    def is_told_to_stop(self) -> bool:
        return bool(self._stop_requested or self._shutdown_requested_date)

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        """Wait for the next job. Returning none makes RQ end the worker."""
        while not (found := super().dequeue_job_and_maintain_ttl(timeout, _IDLE_SECONDS)) and not self.is_done():
            pass
        return found


class JobQueue:
    """The job queue of one run. Every method blocks, and raises RedisError while Redis is unreachable."""

    def __init__(self, config: Config) -> None:
        """Raises InputError if the run has no Redis that RQ can use."""
        if (address := Address.parse(find_redis(config))).kind == "cluster":
            raise InputError("RQ does not work on a Redis Cluster. `eval` and `rescore` work without it")
        self._config = config
        self._redis = address.connect(redis, protocol=2, socket_timeout=30)
        name = f"rewardstream-{config.run}"
        self._queue = Queue(name, self._redis, job_class=_RestrictedJob, serializer=JSONSerializer)

    def has_a_worker(self) -> bool:
        """Return whether a job worker is alive.

        A killed worker stays registered for a minute. Only a live worker keeps renewing its key's time to live.
        """
        workers = Worker.all(queue=self._queue, job_class=_RestrictedJob, serializer=JSONSerializer)
        return any(self._redis.ttl(worker.key) > _LIVE_TTL_SECONDS for worker in workers)

    def remove(self, job_id: str) -> None:
        _RestrictedJob.fetch(job_id, self._redis, JSONSerializer).delete()

    def clear(self) -> None:
        """Stop the jobs that are under way, and delete all jobs with their results."""
        for job_id in reversed(self._job_ids()):  # The queued jobs go first, so that no worker starts one meanwhile.
            with contextlib.suppress(NoSuchJobError, InvalidJobOperation):  # It has gone, or has ended just now.
                job = _RestrictedJob.fetch(job_id, self._redis, JSONSerializer)
                if job.get_status(refresh=False) == JobStatus.STARTED and job.worker_name:
                    send_command(self._redis, job.worker_name, "stop-job", job_id=job_id)
                job.delete()

    def add(self, kind: str, argument: int | Sequence[str]) -> str:
        """Queue a job, and return its id."""
        kept = {"result_ttl": _KEPT_SECONDS, "failure_ttl": _KEPT_SECONDS}
        return self._queue.enqueue(kind, argument, job_timeout=-1, **kept).id

    def describe(self, job_id: str) -> dict[str, Any]:
        """Return the object that `jobs list` prints for this job."""
        try:
            job = _RestrictedJob.fetch(job_id, self._redis, JSONSerializer)
        except (NoSuchJobError, ValueError):
            raise InputError(f"there is no job {job_id}. `rewardstream jobs list` shows the ids") from None
        status = job.get_status(refresh=False)  # Read once, or a job that ends just now would lack its result.
        result = job.latest_result() if status in (JobStatus.FINISHED, JobStatus.FAILED) else None
        error = result and result.exc_string and result.exc_string.rpartition("Error: ")[2].strip()
        kind = str(job.func_name).removeprefix("rewardstream.")
        outcome = {"result": result and result.return_value, "error": error}
        return {"id": job.id, "kind": kind, "arguments": list(job.args), "status": status.value, **outcome}

    def describe_all(self) -> Iterator[dict[str, Any]]:
        for job_id in self._job_ids():
            if _RestrictedJob.exists(job_id, self._redis):
                yield self.describe(job_id)

    def retry(self, ids: Sequence[str]) -> int:
        """Queue the failed jobs with these ids again, or all failed jobs, and return their number."""
        self._queue.started_job_registry.cleanup()  # This marks the jobs of dead workers as failed.
        registry = self._queue.failed_job_registry
        failed = registry.get_job_ids()
        if unknown := set(ids).difference(failed):
            raise InputError(f"there is no failed job {min(unknown)}. `rewardstream jobs list` shows the ids")
        for job_id in ids or failed:
            registry.requeue(job_id)
        return len(ids or failed)

    def work(self, overrides: Sequence[str], *, until_done: bool, status_on_signal: int) -> int:
        """Do jobs until a signal comes, or with `until_done` until the run is done and no job is left.

        On SIGTERM the job under way is finished first. An outage of Redis only pauses the work. `overrides` are the
        worker's own, and are applied again whenever the config is read for a job. Returns the exit status.
        """
        _RestrictedJob.worker_config = CommandConfig(self._config, overrides)
        options: dict[str, Any] = {
            "job_class": _RestrictedJob,
            "serializer": JSONSerializer,
            "job_monitoring_interval": 5,
        }
        while True:
            for number in (signal.SIGINT, signal.SIGTERM):  # Until RQ sets its own handlers, no job is under way.
                signal.signal(number, lambda *_: os._exit(status_on_signal))
            worker = None
            try:
                worker = _JobWorker([self._queue], connection=self._redis, worker_ttl=20, **options)
                if until_done:
                    worker.is_done = self._is_done
                worker.work(logging_level="WARNING")  # This also returns after some errors of Redis.
                if worker.is_told_to_stop:
                    return status_on_signal
                if worker.is_done():
                    return 0
            except RedisError as error:
                if not is_outage(error):
                    raise
                if worker and worker.is_told_to_stop:
                    return status_on_signal
                if worker and worker.pubsub_thread:  # RQ would stop this thread only after a last write.
                    worker.pubsub_thread.stop()
            self._redis.connection_pool.disconnect(inuse_connections=False)  # They may lead to a former master.
            time.sleep(_IDLE_SECONDS)

    def _job_ids(self) -> list[str]:
        queue = self._queue
        registries = queue.finished_job_registry, queue.failed_job_registry, queue.started_job_registry, queue
        return list(dict.fromkeys(job_id for registry in registries for job_id in registry.get_job_ids()))

    def _is_done(self) -> bool:
        """Return whether the run is done and the queue is empty."""
        newest = self._redis.xrevrange(Keys(self._config.run).progress, count=1)
        progress = decode(Progress, newest[0][1]) if newest else Progress(policy_version=0)
        return (
            progress.phase == "done" and progress.policy_version >= self._config.trainer.steps and not self._queue.count
        )


def has_a_job_worker(config: Config) -> bool:
    try:
        return JobQueue(config).has_a_worker()
    except (InputError, RedisError):
        return False


def _perform(worker: CommandConfig, kind: str, argument: Any) -> Any:
    """Do one job, and return its result. The job has a process of its own, which frees the GPU when it ends."""
    config = reload_config(worker)
    if kind == EVAL:
        words = ["eval", "--checkpoint", str(int(argument))]
    elif unknown := [name for name in argument if name not in config.settings.rewards]:
        raise InputError(f"the job worker's config has no reward {unknown[0]!r}")
    else:
        words = ["rescore", *(f"--reward={name}" for name in argument)]
    with hand_over(CommandConfig(config, worker.overrides)) as inherited:
        done = subprocess.run(
            child_command([*words, "--here"], config),
            env={**os.environ, **{name: str(descriptor) for name, descriptor in inherited.items()}},
            pass_fds=list(inherited.values()),
            capture_output=True,
            text=True,
            errors="replace",
            preexec_fn=die_with(os.getpid()),
        )
    print(done.stderr, end="", file=sys.stderr, flush=True)
    if done.returncode not in (0, SOME_FAILED):
        raise RunError(done.stderr[-4000:].rpartition("error: ")[2] or f"it ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def reload_config(worker: CommandConfig) -> Config:
    """Read the job worker's config file again, so that a job sees the edits made since the worker started.

    An agent keeps the URLs of the servers that `rewardstream run` has launched for it.
    """
    config = load_config(worker.config.path, worker.overrides)
    launched = {name: agent.server for name, agent in worker.config.settings.agents.items() if agent.server}
    agents = dict(config.settings.agents)
    for name, agent in agents.items():
        if agent.server and not agent.server.urls and name in launched and launched[name].replicas:
            server = agent.server.model_copy(update={"urls": launched[name].urls})
            agents[name] = agent.model_copy(update={"server": server})
    return config.changed(agents=agents)
