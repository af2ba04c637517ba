"""The batches since the last checkpoint. A batch is here before Redis may forget it."""

from collections.abc import Sequence
from pathlib import Path

from infra.errors import InputError
from infra.messages.codec import decode, encode
from infra.messages.types import Score, Trajectory
from infra.messages.values import pack, unpack
from infra.output import OutputFolder, atomically
from infra.settings.schema import TrainerSettings
from trainer.batch import Group, Scored

FORMAT = 1
_UPDATE = {"learning_rate", "weight_decay", "clip", "max_grad_norm"}


class Journal:
    def __init__(self, output: OutputFolder) -> None:
        self._output = output

    def checkpoint(self) -> tuple[int, Path | None]:
        """The step and the folder of the newest checkpoint."""
        return max(_numbered(self._output.checkpoints), default=(0, None))

    def last_step(self) -> int:
        return max([self.checkpoint()[0], *(step for step, _ in _numbered(self._output.journal))])

    def write(self, step: int, groups: Sequence[Group], settings: TrainerSettings) -> None:
        """The settings of the update are kept too, so that repeating the step gives the same weights."""
        entries = [[(encode(trajectory), encode(score)) for trajectory, score in group] for group in groups]
        with atomically(self._path(step)) as draft:
            draft.write_bytes(
                pack({"format": FORMAT, "groups": entries, "update": settings.model_dump(include=_UPDATE)})
            )

    def read(self, step: int, settings: TrainerSettings) -> tuple[list[Group], TrainerSettings]:
        """The step's groups, and `settings` as they were for its update."""
        path = self._path(step)
        try:
            content = unpack(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"it has format {content['format']}, and this release reads {FORMAT}")
            groups = [
                [Scored(decode(Trajectory, t), decode(Score, s)) for t, s in group] for group in content["groups"]
            ]
            return groups, settings.model_copy(update=content["update"])
        except (OSError, KeyError, ValueError) as error:
            raise InputError(f"cannot resume from {path}: {error}. Restore it, or start again with --fresh") from error

    def forget_through(self, checkpoint_step: int) -> None:
        for step, path in _numbered(self._output.journal):
            if step <= checkpoint_step:
                path.unlink()

    def _path(self, step: int) -> Path:
        return self._output.journal / f"{step:06d}.msgpack"


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    return [(int(path.stem), path) for path in folder.glob("*") if path.stem.isdecimal()]
