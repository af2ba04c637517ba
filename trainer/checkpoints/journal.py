"""The journal: the batches trained on since the last checkpoint. They are replayed after a crash."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from infra.errors import InputError
from infra.messages.codec import decode, encode
from infra.messages.large_values import LargeValues
from infra.messages.types import ScoreMessage, Trajectory
from infra.messages.values import pack, unpacker
from infra.output import OutputFolder, atomically, paths_by_step
from infra.settings.config import Config
from infra.settings.schema import TrainerSettings
from trainer.batches.groups import Batch, ScoredTrajectory, large_values_of, with_large_values
from trainer.batches.position import Position

FORMAT = 2
_POSITION = TypeAdapter(Position)
_FUNCTION_KEYS = ("advantage", "loss")
# These keys of `trainer` decide an update's result. They are stored, so that a replay gives the same weights.
_UPDATE_KEYS = {
    *_FUNCTION_KEYS,
    *("credit", "discount", "loss_kwargs", "average", "kl", "reference", "mask_truncated", "minibatches", "passes"),
    *("learning_rate", "warmup_steps", "schedule", "steps", "weight_decay", "max_grad_norm"),
}


class Journal:
    """The folder `journal/`, with one file for each step. A batch is written here before Redis may forget it."""

    def __init__(self, config: Config, fence: Callable[[], None]) -> None:
        self._config, self._fence = config, fence
        self._folder = OutputFolder(config.output).journal

    def last_step(self) -> int:
        return max((step for step, _ in paths_by_step(self._folder)), default=0)

    def write(self, batch: Batch) -> None:
        """Write one msgpack map, followed by the large values of each group that has some."""
        large = large_values_of(batch.groups)
        content = {
            "format": FORMAT,
            "large": [values.digest for values in large],
            "groups": [[(encode(trajectory), encode(score)) for trajectory, score in group] for group in batch.groups],
            "dropped": batch.dropped,
            "position": _POSITION.dump_python(batch.position, mode="json"),
            "update": batch.settings.model_dump(include=_UPDATE_KEYS),
            "max_new_tokens": batch.max_new_tokens,
        }
        self._fence()
        with atomically(self._path(batch.step)) as draft, draft.open("wb") as file:
            file.writelines(map(pack, [content, *(values.packed for values in large)]))
            self._fence()

    def read(self, step: int) -> Batch:
        """Returns a step's batch, with the settings that the step had. Raises InputError if it cannot be read."""
        path = self._path(step)
        try:
            with path.open("rb") as file:
                content, *packed = unpacker(file_like=file, max_buffer_size=0)
            if content["format"] not in (1, FORMAT):
                raise ValueError(f"it has format {content['format']}, and this release reads 1 and {FORMAT}")
            groups = [
                [ScoredTrajectory(decode(Trajectory, t), decode(ScoreMessage, s)) for t, s in group]
                for group in content["groups"]
            ]
            large = {values.digest: values for values in map(LargeValues, packed)}
            if list(large) != content.get("large", []):
                raise ValueError("its rows' large values are damaged")
            groups = [with_large_values(group, large) for group in groups]
            # Format 1 lacks these two. Its steps took the prompts in order.
            in_order = Position(watermark=groups[-1][0].trajectory.meta.number + 1)
            position = _POSITION.validate_python(content.get("position", in_order))
            max_new_tokens = content.get("max_new_tokens", self._config.rollout.max_new_tokens)
            settings = self._settings_of(content["update"])
            return Batch(step, groups, content["dropped"], position, settings, max_new_tokens)
        except (OSError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"cannot resume from {path}: {error}. Restore it, or start again with --fresh") from error

    def delete_through(self, checkpoint_step: int) -> None:
        """Delete the batches that a checkpoint has made unnecessary."""
        for step, path in paths_by_step(self._folder):
            if step <= checkpoint_step:
                path.unlink()

    def _settings_of(self, stored: dict[str, Any]) -> TrainerSettings:
        present = self._config.trainer
        # The file of a user's function may have moved with the project. If only its folder differs, the new path holds.
        moved = {key for key in _FUNCTION_KEYS if Path(getattr(present, key)).name == Path(stored[key]).name}
        return present.model_copy(update={key: value for key, value in stored.items() if key not in moved})

    def _path(self, step: int) -> Path:
        return self._folder / f"{step:06d}.msgpack"
