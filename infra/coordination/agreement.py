"""Checks that all roles of a run have the same settings and data.

Roles that are started separately may be given different configs, which would hang the run or skew its results. So the
trainer publishes its settings, and the other roles compare theirs.
"""

import json
from collections.abc import Iterable
from typing import Any

from infra.errors import InputError
from infra.settings.config import Config
from infra.settings.fixed import fixed_settings
from infra.streams.broker import Broker


async def publish_settings(broker: Broker, config: Config, data: str = "") -> None:
    """Store the trainer's settings in Redis. `data` is the digest of the training prompts, if the run has begun."""
    await broker.call("HSET", broker.keys.state, "settings", json.dumps(_shared_settings(config)), "trained_data", data)


async def check_data(broker: Broker, digest: str) -> None:
    """Store the digest of the producer's prompts. Raises InputError if the run has been trained on other prompts.

    A run's position in its data consists of prompts' numbers, which would point to other rows in other data.
    """
    if await broker.call("HGET", broker.keys.state, "trained_data") not in (None, b"", digest.encode()):
        raise InputError(
            "data.train gives other prompts than the run was started with, so its position in them is lost. "
            "Change it back to resume, with its weights, its columns and the limits on a prompt's length, "
            "or choose another `output`. --fresh deletes the old run and starts again"
        )
    await broker.call("HSET", broker.keys.state, "data", digest)


async def check_agreement(broker: Broker, config: Config, keys: Iterable[str]) -> None:
    """Raises InputError if the trainer has another value for one of `keys`."""
    ours = _shared_settings(config)
    theirs = json.loads(await broker.call("HGET", broker.keys.state, "settings") or "{}")
    for key in keys:
        if theirs.get(key, ours[key]) != ours[key]:
            raise InputError(
                f"{key} is {ours[key]!r} here, but {theirs[key]!r} in the run's trainer. Give all roles the same"
            )


def _shared_settings(config: Config) -> dict[str, Any]:
    mode = "colocate" if config.mode.colocate else "stream"
    has_eval = config.settings.data is not None and bool(config.data.eval)
    return fixed_settings(config) | {
        "scoring.mode": mode,
        "rollout.backend": config.rollout.backend,
        "trainer.weights_url": "given" if config.trainer.weights_url else "missing",
        "data.eval": "given" if has_eval else "missing",
    }
