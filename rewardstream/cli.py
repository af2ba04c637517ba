"""The command line. Each command imports what it needs when it runs."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from infra.errors import INTERRUPTED, ReportedError
from infra.settings.load import load_config
from infra.tasks import Stop, race
from infra.terminal import printable, start_logging
from rewardstream.launcher.readiness import announce_error, is_launched

app = typer.Typer(
    help="Reinforcement learning for language models, with scoring as its own service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as trainer.steps=5. These beat the file.")
]
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Delete the run's results and its keys in Redis, and start again.")
]
Debug = Annotated[
    bool, typer.Option("--debug", help="Run rewards in this process, with no time-out, so that breakpoint() works.")
]
RunSource = Annotated[Path, typer.Argument(metavar="CONFIG|FOLDER", help="A config, or a run's output folder.")]
Here = Annotated[bool, typer.Option("--here", help="Do it in this process, also if there is a job worker.")]
Queued = Annotated[bool, typer.Option("--queue", help="Only queue it, and write the job's id.")]
Replica = Annotated[
    int, typer.Option(metavar="N", min=0, help="Which of its `devices` this worker takes, in rotation.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rewardstream {version('rewardstream')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a working project: a config, rewards and data."""
    from rewardstream.quickstart.project import write_project

    async def write(_: asyncio.Event) -> None:
        write_project(folder)

    _execute("init", write)


@app.command()
def run(config: ConfigPath, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Run the whole loop on this machine. The same command resumes it."""
    from rewardstream.launcher.run import run_locally

    _execute("run", lambda stop: run_locally(config, overrides or [], stop, fresh=fresh))


@app.command()
def producer(config: ConfigPath, overrides: Overrides = None) -> None:
    """Put prompts on the stream as the trainer admits them."""
    from rewardstream.roles import run_producer

    _execute("producer", lambda stop: run_producer(load_config(config, overrides or []), stop))


@app.command()
def agent_worker(config: ConfigPath, overrides: Overrides = None, replica: Replica = 0) -> None:
    """Turn prompts into trajectories. Start as many as you like."""
    from rewardstream.roles import run_agent_worker

    _execute("agent-worker", lambda stop: run_agent_worker(load_config(config, overrides or []), replica, stop))


@app.command()
def reward_worker(
    config: ConfigPath,
    overrides: Overrides = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="The pool to serve, if there are several.")] = None,
    replica: Replica = 0,
    debug: Debug = False,
    search: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Score trajectories. Start as many as you like."""
    from rewardstream.roles import run_reward_worker

    _execute(
        "reward-worker",
        lambda stop: run_reward_worker(load_config(config, overrides or []), pool, replica, search, stop, debug=debug),
    )


@app.command()
def trainer(config: ConfigPath, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Learn from scored trajectories, and publish weights. It can also be started by torchrun."""
    from rewardstream.roles import run_trainer

    _execute("trainer", lambda stop: run_trainer(load_config(config, overrides or []), stop, fresh=fresh))


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="JSONL, JSON, Parquet or CSV rows with `response` or `messages`.")],
    reward: Annotated[
        list[str] | None, typer.Option(metavar="USE", help="A built-in, file.py:name or module:name. Several add up.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use its rewards or, with a redis.url, its running workers.")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", min=1, help="How many reward workers to start.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Seconds that a reward may take for one row.  [default: 30]")
    ] = None,
    patience: Annotated[
        float, typer.Option(metavar="S", help="Give up when no score has come for this long, beyond the time-out.")
    ] = 120,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")] = None,
    debug: Debug = False,
) -> None:
    """Score a file of responses, and write one JSON line for each. Exits with 3 if some failed."""
    from rewardstream.score import ScoreJob

    _execute(
        "score", lambda stop: ScoreJob(file, reward or [], config, workers, timeout, patience, out, debug).run(stop)
    )


@app.command()
def check(config: ConfigPath, overrides: Overrides = None, debug: Debug = False) -> None:
    """Try the data, the rewards and their servers on a few rows. Exits with 1 if a reward fails."""
    from rewardstream.check import check

    _execute("check", lambda stop: check(load_config(config, overrides or []), stop, debug=debug))


@app.command()
def status(
    config: ConfigPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write one JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every two seconds.")] = False,
) -> None:
    """Show each stage of a run, and say which holds it back."""
    from rewardstream.status.report import show_status

    _execute(
        "status",
        lambda stop: race(show_status(load_config(config, overrides or []), as_json=as_json, watch=watch), stop.wait()),
    )


@app.command()
def dashboard(
    source: RunSource,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8765,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Whoever can reach it can read the run.")] = "127.0.0.1",
) -> None:
    """Serve a read-only page on a run, and /metrics for Prometheus."""
    from rewardstream.dashboard.server import serve_dashboard

    _execute("dashboard", lambda stop: serve_dashboard(source, overrides or [], host, port, stop))


@app.command("eval")
def evaluate(
    config: ConfigPath,
    overrides: Overrides = None,
    checkpoint: Annotated[int | None, typer.Option(metavar="STEP", help="[default: the newest]")] = None,
    here: Here = False,
    queue: Queued = False,
) -> None:
    """Evaluate a checkpoint on data.eval, and write its metrics as JSON."""
    from rewardstream.offline.commands import run_eval, where

    _execute(
        "eval",
        lambda stop: _unless_stopped(
            run_eval(load_config(config, overrides or []), checkpoint, where(overrides, here, queue)), stop
        ),
    )


@app.command()
def rescore(
    source: RunSource,
    overrides: Overrides = None,
    reward: Annotated[
        list[str] | None, typer.Option(metavar="USE", help="A reward's name in the config, a built-in or file.py:name.")
    ] = None,
    here: Here = False,
    queue: Queued = False,
) -> None:
    """Score a run's archive with other rewards, and write as JSON how far they agree with the old ones."""
    from rewardstream.offline.commands import run_rescore, where

    _execute(
        "rescore",
        lambda stop: _unless_stopped(
            run_rescore(source, overrides or [], reward or [], where(overrides, here, queue)), stop
        ),
    )


jobs = typer.Typer(help="The queue of `eval` and `rescore` jobs.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(jobs, name="jobs")


@jobs.command("work")
def jobs_work(
    config: ConfigPath,
    overrides: Overrides = None,
    until_done: Annotated[
        bool, typer.Option("--until-done", help="Exit when the run is done and no job is left.")
    ] = False,
) -> None:
    """Do the run's jobs, one at a time. Start as many as you like."""
    from rewardstream.offline.commands import work_on_jobs

    _execute("jobs", lambda stop: work_on_jobs(config, overrides or [], stop, until_done=until_done))


@jobs.command("list")
def jobs_list(config: ConfigPath, overrides: Overrides = None) -> None:
    """Write one JSON line for each, with its status and its result or error."""
    from rewardstream.offline.commands import list_jobs

    _execute("jobs", lambda stop: _unless_stopped(list_jobs(load_config(config, overrides or [])), stop))


@jobs.command("retry")
def jobs_retry(
    config: ConfigPath,
    overrides: Overrides = None,
    ids: Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="Only this job. May be repeated.")] = None,
) -> None:
    """Queue failed jobs again."""
    from rewardstream.offline.commands import retry_jobs

    _execute("jobs", lambda stop: _unless_stopped(retry_jobs(load_config(config, overrides or []), ids or []), stop))


dead = typer.Typer(help="Entries that no worker could finish.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(dead, name="dead")


@dead.command("list")
def dead_list(config: ConfigPath, overrides: Overrides = None) -> None:
    """Write one JSON line for each, with its id and the reason."""
    from rewardstream.dead import list_dead, on_dead

    _execute("dead", lambda stop: race(on_dead(load_config(config, overrides or []), list_dead), stop.wait()))


@dead.command("retry")
def dead_retry(
    config: ConfigPath,
    overrides: Overrides = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Only this entry. May be repeated.")
    ] = None,
) -> None:
    """Put them back on their streams."""
    from rewardstream.dead import on_dead, retry_dead

    retry = partial(retry_dead, ids=ids or [])
    _execute("dead", lambda stop: race(on_dead(load_config(config, overrides or []), retry), stop.wait()))


async def _unless_stopped(work: Awaitable[int | None], stop: Stop) -> int | None:
    await race(working := asyncio.ensure_future(work), stop.wait())
    return INTERRUPTED if working.cancelled() else working.result()


def _execute(name: str, command: Callable[[Stop], Awaitable[int | None]]) -> NoReturn:
    """Run a command with an event that Ctrl-C, SIGTERM and a closed terminal set, and exit with its status."""

    async def main() -> int | None:
        stop = Stop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop.on_signal, number)
        return await command(stop)

    start_logging(name, quiet=is_launched())
    try:
        status = asyncio.run(main()) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except (ReportedError, OSError) as error:
        announce_error(str(error))
        status = error.exit_status if isinstance(error, ReportedError) else 1
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        status = 1
    sys.stderr.flush()
    # A normal exit would wait for the model's thread to end its step. Files are renamed into place, so none is torn.
    os._exit(status)
