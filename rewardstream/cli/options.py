"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as trainer.steps=5. These override the file.")
]
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Delete the run's results and its keys in Redis, and start again.")
]
FailOnSignal = Annotated[
    bool, typer.Option("--fail-on-signal", help="Exit with 130, not 0, after SIGTERM, so that a Job starts it again.")
]
Debug = Annotated[
    bool, typer.Option("--debug", help="Run rewards in this process, with no time-out, so that breakpoint() works.")
]
RunSource = Annotated[Path, typer.Argument(metavar="CONFIG|FOLDER", help="A config, or a run's output folder.")]
Here = Annotated[bool, typer.Option("--here", help="Do the work in this process, even if there is a job worker.")]
Queued = Annotated[bool, typer.Option("--queue", help="Only queue the job, and write its id.")]
Replica = Annotated[
    int, typer.Option(metavar="N", min=0, help="The worker's number, which picks one of `devices` in rotation.")
]
