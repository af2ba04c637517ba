"""The folders of a run's checkpoints. This needs no torch: `trainer/engine/checkpoint.py` writes the tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ValidationError

from infra.errors import InputError
from infra.output import OutputFolder, commit, paths_by_step, remove, start_draft, sync_all
from trainer.batches.position import Position

_INFO_FILE = "checkpoint.json"


def _as_position(stored: Any) -> Any:
    """In format 1, steps took the prompts in order, and the position was the next prompt's number."""
    return Position(watermark=stored) if isinstance(stored, int) else stored


class CheckpointInfo(BaseModel):
    """The content of a checkpoint's `checkpoint.json`: where the run stood when the checkpoint was saved."""

    format: Literal[1, 2] = 2
    step: int = 0
    """The learning rate follows from the step, and the random state from the step and the seed."""
    seed: int = 0
    position: Annotated[Position, BeforeValidator(_as_position)] = Position()
    files: dict[str, int] = {}
    """The size of each tensor file, by which an incomplete copy is detected."""
    line: dict[str, Any] | None = None
    """The step's line of `metrics.jsonl`, in case the trainer dies before it has written that line."""


class CheckpointFolders:
    """The folder `checkpoints/`, with a sub-folder for each of the last `keep` checkpoints."""

    def __init__(self, output: OutputFolder, keep: int, fence: Callable[[], None]) -> None:
        """Raises InputError if the newest checkpoint cannot be read."""
        self._root, self._keep, self._fence = output.checkpoints, keep, fence
        self.newest_folder: Path | None = max(paths_by_step(self._root), default=(0, None))[1]
        self.newest = _read_info(self.newest_folder) if self.newest_folder else CheckpointInfo()

    def begin(self, step: int) -> Path:
        """Returns an empty, hidden folder for a checkpoint's tensors. What a killed trainer has left is removed."""
        self._fence()
        self._remove_drafts()
        (draft := start_draft(self._root / f"{step:06d}")).mkdir()
        return draft

    def finish(self, draft: Path, info: CheckpointInfo) -> None:
        """Make the draft a checkpoint, which appears whole or not at all. Only then are old ones deleted."""
        target = self._root / f"{info.step:06d}"
        self._fence()
        info = info.model_copy(update={"files": _file_sizes(draft)})
        (draft / _INFO_FILE).write_text(info.model_dump_json(indent=2) + "\n")
        sync_all(draft)  # This takes long, so the fence comes after it.
        self._fence()
        commit(draft, target)
        self.newest_folder, self.newest = target, info
        self._remove_old()

    def _remove_old(self) -> None:
        """An old folder is renamed before it is deleted, so that a half-deleted one is never taken for a checkpoint."""
        for _, path in sorted(paths_by_step(self._root))[: -self._keep]:
            path.rename(start_draft(path))
        self._remove_drafts()

    def _remove_drafts(self) -> None:
        for leftover in self._root.glob(".*.draft"):
            remove(leftover)


def _read_info(folder: Path) -> CheckpointInfo:
    try:
        info = CheckpointInfo.model_validate_json((folder / _INFO_FILE).read_bytes())
        if not info.files.items() <= _file_sizes(folder).items():
            raise OSError("a file is missing, or has another size")
    except (OSError, ValidationError) as error:
        advice = "Restore it, delete it to go back to the one before, or use --fresh"
        raise InputError(f"{folder} is damaged, or from a later release. {advice}") from error
    return info


def _file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
