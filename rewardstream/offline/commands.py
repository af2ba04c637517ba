"""The commands `eval`, `rescore` and `jobs`. `eval` and `rescore` hand their work to a job worker if one runs."""

import asyncio
import contextlib
import hashlib
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from redis.exceptions import NoPermissionError, RedisError

from infra.errors import InputError, RunError
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream.configs import config_of
from rewardstream.launcher.console import show
from rewardstream.launcher.handover import CommandConfig, load_command_config
from rewardstream.launcher.redis_server import connected_to_run, find_redis
from rewardstream.offline.evaluate import evaluate, evaluate_model, find_checkpoint
from rewardstream.offline.jobs import EVAL, RESCORE, JobQueue, has_a_job_worker
from rewardstream.offline.rescore import archive_files, rescore, summarize
from rewardstream.scoring.command import SOME_FAILED
from trainer.reporting.metrics import describe

log = logging.getLogger(__name__)

T = TypeVar("T")
Place = Literal["here", "queue", "anywhere"]
"""Where work is done: in this process, in a job that is not waited for, or by a job worker if there is one."""

_POLL_SECONDS = 0.5
_ADDRESS_KEYS = ("redis.", "run=", "output=")  # These overrides only say which run is meant.


def choose_place(overrides: Sequence[str] | None, here: bool, queue: bool) -> Place:
    """Decide where to work. Overrides keep the work here, because a job worker has a config of its own."""
    if not queue:
        return "here" if here or overrides else "anywhere"
    if here or any(not override.startswith(_ADDRESS_KEYS) for override in overrides or ()):
        raise InputError("a job runs with the job worker's config, so --queue cannot have --here or other settings")
    return "queue"


async def run_eval(command: CommandConfig, step: int | None, model: str | None, place: Place) -> int:
    """Evaluate a checkpoint or a model, and return the exit status. Overrides of `data` add to the files' name."""
    config = command.config
    data_overrides = [override for override in command.overrides if override.startswith("data.")]
    suffix = f"-{_digest(repr(data_overrides))}" if data_overrides else ""
    if model is None:
        step = find_checkpoint(config, step)
        work = partial(evaluate, config, step, f"eval-{step:06d}{suffix}", show)
    elif step is not None or place == "queue":
        raise InputError("--model takes a checkpoint's place, in this process. Omit --checkpoint and --queue")
    else:
        model, name = _model_and_file_name(model)
        work, place = partial(evaluate_model, config, model, name + suffix, show), "here"
    if metrics := await _do_or_queue(config, EVAL, step, place, work):
        show(describe(metrics))
    return SOME_FAILED if metrics.get("eval/failed") else 0


def _model_and_file_name(model: str) -> tuple[str, str]:
    """Return the name to load, and a name for the results. A folder's has a digest, since many are named `final`."""
    if not model:
        raise InputError("--model is empty")
    if not (folder := Path(model).expanduser()).is_dir():
        return model, model.replace("/", "--")
    folder = folder.resolve()
    return str(folder), f"{folder.parent.name}--{folder.name}-{_digest(ascii(str(folder)))}".lstrip(".-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


async def run_rescore(source: Path, overrides: Sequence[str], rewards: Sequence[str], place: Place) -> int:
    """Rescore a run's archive, and return the exit status. `source` is a config, or the run's output folder."""
    if source.is_dir() and not rewards:
        raise InputError("a folder does not say which rewards to use. Name one with --reward, or give a config")
    config = config_of({"output": source}) if source.is_dir() else load_command_config(source, overrides).config
    archive_files(config)  # A missing archive is reported before a job is queued.
    if not_in_config := [use for use in rewards if use not in config.settings.rewards]:
        if place == "queue":
            raise InputError(f"a job can use only the config's rewards, by name. Add {not_in_config[0]} there")
        place = "here"
    if report := await _do_or_queue(config, RESCORE, list(rewards), place, partial(rescore, config, rewards, show)):
        show(summarize(report))
    return SOME_FAILED if report.get("failed") else 0


async def work_on_jobs(command: CommandConfig, stop: asyncio.Event, *, until_done: bool, status_on_signal: int) -> int:
    """Wait for Redis, be a job worker, and return the exit status. RQ blocks this thread and handles the signals."""
    config = command.config
    config.require("rewards", *(["trainer"] if until_done else []))
    async with Broker(find_redis(config), config.run) as broker:
        await race(broker.call("PING"), stop.wait())
    if stop.is_set():
        return status_on_signal
    return JobQueue(config).work(command.overrides, until_done=until_done, status_on_signal=status_on_signal)


async def list_jobs(config: Config) -> None:
    async with connected_to_run(config, show):
        for job in await _with_queue(config, lambda jobs: list(jobs.describe_all())):
            print(json.dumps(job))


async def retry_jobs(config: Config, ids: Sequence[str]) -> None:
    async with connected_to_run(config, show):
        show(f"{await _with_queue(config, lambda jobs: jobs.retry(ids))} jobs are queued again.")


async def delete_jobs(config: Config) -> None:
    """Delete a run's jobs when it starts afresh. On a Cluster, or without permission to use RQ, it can have none."""

    def clear(jobs: JobQueue) -> None:
        with contextlib.suppress(NoPermissionError):
            jobs.clear()

    with contextlib.suppress(InputError):
        await _with_queue(config, clear)


async def _with_queue(config: Config, action: Callable[[JobQueue], T]) -> T:
    """Call `action` with the run's job queue, on a thread because the queue's methods block."""
    try:
        return await asyncio.to_thread(lambda: action(JobQueue(config)))
    except RedisError as error:
        raise RunError(f"the jobs cannot be reached: {error}") from error


async def queue_evaluation(config: Config, step: int) -> None:
    """Queue the evaluation of a checkpoint. A failure is only logged, so that training goes on."""
    try:
        await asyncio.wait_for(_with_queue(config, lambda jobs: jobs.add(EVAL, step)), 5)
    except (InputError, RunError, TimeoutError) as error:
        log.warning("the evaluation of checkpoint %d is not queued: %s", step, error or "Redis does not answer")


async def _do_or_queue(
    config: Config, kind: str, argument: Any, place: Place, work: Callable[[], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """Get the result from `work` or from a job worker, print it, and return it.

    If the job is only to be queued, print its id and return an empty result.
    """
    if place == "queue":
        print(json.dumps({"job": await _with_queue(config, lambda jobs: jobs.add(kind, argument))}))
        return {}
    result = None
    if place == "anywhere" and await asyncio.to_thread(has_a_job_worker, config):
        result = await _run_as_job(config, kind, argument)
    if not result:
        result = await work()
    print(json.dumps(result))
    return result


async def _run_as_job(config: Config, kind: str, argument: Any) -> dict[str, Any] | None:
    """Queue a job and wait for its result. Return None if the job worker turns out to be gone."""
    job_id = await _with_queue(config, lambda jobs: jobs.add(kind, argument))
    show(f"A job worker has this as job {job_id}, with its own config. --here would do it in this process.")
    while True:
        has_a_worker, job = await _with_queue(config, lambda jobs: (jobs.has_a_worker(), jobs.describe(job_id)))
        if job["status"] == "finished":
            return dict(job["result"])
        if job["status"] not in ("queued", "started"):
            raise RunError(f"the job has failed: {job['error']}")
        if not has_a_worker:
            show("The job worker is gone, so this process does the work.")
            await _with_queue(config, lambda jobs: jobs.remove(job_id))
            return None
        await asyncio.sleep(_POLL_SECONDS)
