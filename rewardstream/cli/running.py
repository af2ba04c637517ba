"""The commands that start work: `init`, `run`, the four roles, `score`, `serve` and `check`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from rewardstream.cli.execute import config_from, execute
from rewardstream.cli.options import ConfigPath, Debug, FailOnSignal, Fresh, Overrides, Replica
from rewardstream.launcher.handover import load_command_config

app = typer.Typer(rich_markup_mode=None)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a working project: a config, rewards and data."""
    from rewardstream.quickstart.project import write_project

    async def write(_: asyncio.Event) -> None:
        write_project(folder)

    execute("init", write)


@app.command()
def run(config: ConfigPath, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Run the whole loop on this machine. The same command resumes it."""
    from rewardstream.run.command import run_locally

    execute("run", lambda stop: run_locally(load_command_config(config, overrides), stop, fresh=fresh))


@app.command()
def producer(config: ConfigPath, overrides: Overrides = None, fail_on_signal: FailOnSignal = False) -> None:
    """Put prompts on the stream as the trainer admits them."""
    from rewardstream.roles import run_producer

    execute("producer", lambda stop: run_producer(config_from(config, overrides), stop), fail_on_signal=fail_on_signal)


@app.command()
def agent_worker(
    config: ConfigPath, overrides: Overrides = None, replica: Replica = 0, fail_on_signal: FailOnSignal = False
) -> None:
    """Turn prompts into trajectories. Start as many as you like."""
    from rewardstream.roles import run_agent_worker

    execute(
        "agent-worker",
        lambda stop: run_agent_worker(config_from(config, overrides), replica, stop),
        fail_on_signal=fail_on_signal,
    )


@app.command()
def reward_worker(
    config: ConfigPath,
    overrides: Overrides = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="The pool to serve, if there are several.")] = None,
    replica: Replica = 0,
    debug: Debug = False,
    fail_on_signal: FailOnSignal = False,
) -> None:
    """Score trajectories. Start as many as you like."""
    import uvloop  # It shortens a sample's round trip by a quarter.

    from rewardstream.roles import run_reward_worker

    execute(
        "reward-worker",
        lambda stop: run_reward_worker(config_from(config, overrides), pool, replica, stop, debug=debug),
        uvloop.run,
        fail_on_signal=fail_on_signal,
    )


@app.command()
def trainer(
    config: ConfigPath, overrides: Overrides = None, fresh: Fresh = False, fail_on_signal: FailOnSignal = False
) -> None:
    """Learn from scored trajectories, and publish weights. It can also be started by torchrun."""
    from rewardstream.roles import run_trainer

    execute(
        "trainer",
        lambda stop: run_trainer(config_from(config, overrides), stop, fresh=fresh),
        fail_on_signal=fail_on_signal,
    )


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
    """Score a file of responses, and write one JSON line for each row. Exits with 3 if some rows failed."""
    from rewardstream.scoring.command import ScoreCommand

    execute("score", ScoreCommand(file, reward or [], config, workers, timeout, patience, out, debug).run)


@app.command()
def serve(
    config: ConfigPath,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Beyond loopback, set serve.tokens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 chooses a free port.")] = 8080,
) -> None:
    """Serve scoring over HTTP, with the workers at redis.url, or else with workers of its own."""
    import uvloop

    from rewardstream.server.command import serve_scoring

    execute("serve", lambda stop: serve_scoring(config_from(config, overrides), host, port, stop), uvloop.run)


@app.command()
def check(config: ConfigPath, overrides: Overrides = None, debug: Debug = False) -> None:
    """Try the data, the rewards and their servers on a few rows. Exits with 1 if a reward fails."""
    from rewardstream.check.command import check_config

    execute("check", lambda stop: check_config(config_from(config, overrides), stop, debug=debug))
