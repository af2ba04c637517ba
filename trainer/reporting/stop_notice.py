"""Writing and reading `stopped.json`, which says what error has stopped a run. The next trainer removes the file."""

import json
import traceback
from typing import Any

from infra.errors import ReportedError
from infra.output import OutputFolder, atomically
from infra.settings.redaction import text_without_secrets

FORMAT = 1


def write_stop_notice(output: OutputFolder, error: Exception, batch: str | None) -> None:
    """Write the error. If failed samples have caused it, `batch` names them, as "train-3" or "eval-10" does."""
    reason = str(error)
    if not isinstance(error, ReportedError):
        reason = "".join([*traceback.format_exception_only(error), *traceback.format_exception(error)])
    notice = {"format": FORMAT, "reason": text_without_secrets(reason), "batch": batch}
    with atomically(output.stop_notice) as draft:
        draft.write_text(json.dumps(notice) + "\n")


def read_stop_notice(output: OutputFolder) -> dict[str, Any] | None:
    """Return the notice, or None if no error has stopped the run."""
    try:
        return dict(json.loads(output.stop_notice.read_bytes()))
    except FileNotFoundError:
        return None
