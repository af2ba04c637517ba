"""Going back to an older checkpoint, which a user asks for by deleting the newer ones."""

import json
import logging
import time

from infra.errors import InputError
from infra.output import OutputFolder, atomically, paths_by_step
from infra.settings.config import Config
from trainer.checkpoints.run_record import RunRecord
from trainer.lease import TrainerLease
from trainer.reporting.metrics_file import read_metrics
from trainer.reporting.shadow import rewind_shadow_log

log = logging.getLogger(__name__)


async def rewind_if_needed(config: Config, lease: TrainerLease, record: RunRecord) -> RunRecord:
    """Rewinds the run if it had gone further than its checkpoints and journal reach, and returns its record.

    The files of the later steps are moved to `rewound/`. This can be repeated after a crash.
    """
    output = OutputFolder(config.output)
    step = max((step for step, _ in paths_by_step(output.checkpoints)), default=0)
    journal = dict(paths_by_step(output.journal))
    while step + 1 in journal:
        step += 1
    lines = read_metrics(output)[0]
    if (reached := max([0, *journal, *(line["step"] for line in lines)])) <= step:
        return record
    if not step:
        raise InputError(
            f"the run in {output.root} has reached step {reached}, but its checkpoints and its journal are gone. "
            "Restore them, or start again with --fresh"
        )
    await lease.empty_redis(config.pools)
    record = RunRecord(fixed=record.fixed, data=record.data)  # The new id tells the dashboard and trackers to restart.
    record.save(output)
    aside = output.rewound / time.strftime("%Y%m%d-%H%M%S")
    for folder in (output.journal, output.archive, output.evaluations, output.failures, output.tokens):
        for path in (path for path in folder.glob("[0-9]*") if int(path.stem.partition("-")[0]) > step):
            (aside / folder.name).mkdir(parents=True, exist_ok=True)
            path.rename(aside / folder.name / path.name)
    rewind_shadow_log(output.shadow, aside / output.shadow.name, step)
    for path, kept in ((aside / output.metrics.name, lines), (output.metrics, [n for n in lines if n["step"] <= step])):
        with atomically(path) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in kept))
    log.warning("going back from step %d to step %d. What the later steps left is in %s", reached, step, aside)
    return record
