"""Starting each pool's workers."""

import json
import os

from infra.errors import InputError
from infra.settings.config import Config
from infra.settings.schema import ENV_PREFIX, RewardSettings, ScoringSettings
from infra.streams.broker import Broker
from infra.tasks import together
from rewardstream.launcher.cores import thread_environment, usable_cores
from rewardstream.launcher.supervisor import Supervisor

_LONGEST_VARIABLE = 130_000  # Linux takes 128 KiB


def without_shadows(config: Config) -> Config:
    """Only a trainer listens to a shadow pool."""
    rewards = {name: reward for pool in config.pools if not pool.shadow for name, reward in pool.rewards.items()}
    pools = {name: pool for name, pool in config.scoring.pools.items() if not pool.shadow}
    return config.changed(rewards=rewards, scoring=config.scoring.model_copy(update={"pools": pools}))


def for_scoring_only(config: Config, rewards: dict[str, RewardSettings] | None = None) -> Config:
    """The config without its training and its shadow pools.

    Other `rewards` take the place of all its own, and of its pools and manager.
    """
    rollout = config.rollout.model_copy(update={"agent": None})
    config = config.changed(trainer=None, agents={}, rollout=rollout)
    return without_shadows(config) if rewards is None else config.changed(rewards=rewards, scoring=ScoringSettings())


async def start_workers(config: Config, broker: Broker, supervisor: Supervisor, default_workers: int = 1) -> None:
    """Start each pool's workers, and wait until they have loaded their rewards.

    They get their settings through the environment, so that no secret is written to a file or a command line.
    """
    sections = config.settings.model_dump(
        mode="json",
        exclude_unset=True,
        exclude_none=True,
        exclude={"output": True, "model": True, "agents": True, "rollout": {"agent"}},
    )
    sections["rewards"] = {name: reward.model_dump(mode="json") for name, reward in config.rewards.items()}
    sections["redis"] = {"url": broker.url, "lease": config.redis.lease}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    for name, value in sections.items():
        environment[ENV_PREFIX + name.upper()] = json.dumps(value) if isinstance(value, dict) else str(value)
        if len(environment[ENV_PREFIX + name.upper()]) > _LONGEST_VARIABLE:
            raise InputError(
                f"`{name}` has more than {_LONGEST_VARIABLE:,} characters. Have a reward read long text from a file"
            )

    started = []
    for pool in config.pools:
        is_chosen = "workers" in pool.settings.model_fields_set or pool.runs_a_model
        count = pool.settings.workers if is_chosen else default_workers
        threads = thread_environment(max(1, usable_cores() // count) if pool.runs_a_model else 1)
        for replica in range(count):
            options = ["--pool", pool.name, "--replica", str(replica), "--search", config.search[0]]
            started.append(supervisor.start_role("reward-worker", [os.devnull], environment | threads, options))
    await together(*(worker.ready.wait() for worker in started))
