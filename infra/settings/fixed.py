"""The settings that a run's rollouts depend on. They cannot change on a resume, or differ between roles."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from infra.settings.config import Config
from infra.settings.schema import DataSettings

SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
"""The keys of `rollout` that define the sampling distribution."""
_HASHED_TAIL_BYTES = 2**20


def fixed_settings(config: Config) -> dict[str, Any]:
    """Return the value of each fixed setting, by its dotted key."""
    fixed = {
        "model.name": model_identity(config.model.name),
        "seed": config.seed,
        "trainer.groups_per_step": config.trainer.groups_per_step,
        "trainer.lora": config.trainer.lora and config.trainer.lora.model_dump(),
    } | {f"rollout.{key}": getattr(config.rollout, key) for key in ("group_size", *SAMPLING_KEYS)}
    if data := config.settings.data:
        fixed |= {"data.shuffle": data.shuffle} | {f"data.columns.{key}": name for key, name in data.columns}
        shares = [float(f"{float(share):.6g}") for share in data.shares]
        fixed |= {"data.train.weight": shares if len(shares) > 1 else None, "data.train.columns": source_columns(data)}
    return fixed


def source_columns(data: DataSettings) -> list[dict[str, str | None]] | None:
    """Return the columns in which each training source differs from `data.columns`, or None if no source differs."""
    shared = data.columns.model_dump()
    differences = [
        {key: name for key, name in source.columns.over(data.columns) if name != shared[key]}
        for source in data.trained_on
    ]
    return differences if any(differences) else None


def model_identity(model: str, *, is_base: bool = False) -> str:
    """Return text that identifies a model: its name on the hub, or a digest of its folder.

    A folder may move, and many folders have the same name. So the digest covers the size and the end of each file of
    weights. An adapter's identity includes its base model's.
    """
    folder = Path(model)
    if not folder.is_dir():
        return model
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        with path.open("rb") as file:
            offset = file.seek(max(0, path.stat().st_size - _HASHED_TAIL_BYTES))
            digest.update(str(offset).encode() + file.read())
    identity = f"a folder with the weights {digest.hexdigest()[:12]}"
    if not is_base:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # The folder is not a readable adapter.
            base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
            return f"{identity}, an adapter of {model_identity(base, is_base=True)}"
    return identity
