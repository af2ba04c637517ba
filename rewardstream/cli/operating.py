"""The commands for an existing run: `status`, `dashboard`, `eval`, `rescore`, `jobs` and `dead`."""

from functools import partial
from typing import Annotated

import typer

from infra.errors import INTERRUPTED
from infra.tasks import race
from rewardstream.cli.execute import config_from, execute, unless_stopped
from rewardstream.cli.options import ConfigPath, FailOnSignal, Here, Overrides, Queued, RunSource
from rewardstream.launcher.handover import load_command_config

app = typer.Typer(rich_markup_mode=None)


@app.command()
def status(
    config: ConfigPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write one JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show the status again every two seconds.")] = False,
) -> None:
    """Show each stage of a run, and say which stage holds the run back."""
    from rewardstream.status.report import show_status

    execute(
        "status",
        lambda stop: race(show_status(config_from(config, overrides), as_json=as_json, watch=watch), stop.wait()),
    )


@app.command()
def dashboard(
    source: RunSource,
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG|FOLDER|KEY=VALUE]...", help="Runs to compare, and overrides of the configs."),
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 chooses a free port.")] = 8765,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Whoever can reach it can read the run.")] = "127.0.0.1",
) -> None:
    """Serve a read-only page on one run or several, and /metrics for Prometheus."""
    from rewardstream.dashboard.server import serve_dashboard

    execute("dashboard", lambda stop: serve_dashboard(source, others or [], host, port, stop))


@app.command("eval")
def evaluate(
    config: ConfigPath,
    overrides: Overrides = None,
    checkpoint: Annotated[int | None, typer.Option(metavar="STEP", help="[default: the newest]")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Evaluate this model or adapter instead, as a baseline.")
    ] = None,
    here: Here = False,
    queue: Queued = False,
) -> None:
    """Evaluate a checkpoint or any model on data.eval, and write its metrics as JSON."""
    from rewardstream.offline.commands import choose_place, run_eval

    execute(
        "eval",
        lambda stop: unless_stopped(
            run_eval(load_command_config(config, overrides), checkpoint, model, choose_place(overrides, here, queue)),
            stop,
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
    """Score a run's archive with other rewards, and write as JSON how far they agree with the old rewards."""
    from rewardstream.offline.commands import choose_place, run_rescore

    execute(
        "rescore",
        lambda stop: unless_stopped(
            run_rescore(source, overrides or [], reward or [], choose_place(overrides, here, queue)), stop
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
    fail_on_signal: FailOnSignal = False,
) -> None:
    """Do the run's jobs, one at a time. Start as many as you like."""
    from rewardstream.offline.commands import work_on_jobs

    work = partial(work_on_jobs, until_done=until_done, status_on_signal=INTERRUPTED if fail_on_signal else 0)
    execute("jobs", lambda stop: work(load_command_config(config, overrides), stop))


@jobs.command("list")
def jobs_list(config: ConfigPath, overrides: Overrides = None) -> None:
    """Write one JSON line for each job, with its status and its result or error."""
    from rewardstream.offline.commands import list_jobs

    execute("jobs", lambda stop: unless_stopped(list_jobs(config_from(config, overrides)), stop))


@jobs.command("retry")
def jobs_retry(
    config: ConfigPath,
    overrides: Overrides = None,
    ids: Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="Only this job. May be repeated.")] = None,
) -> None:
    """Queue failed jobs again."""
    from rewardstream.offline.commands import retry_jobs

    execute("jobs", lambda stop: unless_stopped(retry_jobs(config_from(config, overrides), ids or []), stop))


dead = typer.Typer(help="Entries that no worker could finish.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(dead, name="dead")


@dead.command("list")
def dead_list(config: ConfigPath, overrides: Overrides = None) -> None:
    """Write one JSON line for each dead entry, with its id and the reason."""
    from rewardstream.status.dead import list_dead, with_run_broker

    execute("dead", lambda stop: race(with_run_broker(config_from(config, overrides), list_dead), stop.wait()))


@dead.command("retry")
def dead_retry(
    config: ConfigPath,
    overrides: Overrides = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Only this entry. May be repeated.")
    ] = None,
) -> None:
    """Put dead entries back on their streams."""
    from rewardstream.status.dead import retry_dead, with_run_broker

    retry = partial(retry_dead, ids=ids or [])
    execute("dead", lambda stop: race(with_run_broker(config_from(config, overrides), retry), stop.wait()))
