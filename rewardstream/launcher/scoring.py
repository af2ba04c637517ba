"""Starting a config's scoring: its model servers, and then each pool's workers."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path

from infra.errors import InputError
from infra.settings.config import Config
from infra.settings.schema import ENV_PREFIX, RewardSettings
from infra.streams.broker import Broker
from infra.tasks import together
from rewardstream.launcher.cores import device_environment, thread_environment, usable_cores
from rewardstream.launcher.supervisor import Supervisor

_HEALTH_CHECK_SECONDS = 0.5


def for_scoring_only(config: Config, rewards: dict[str, RewardSettings] | None = None) -> Config:
    """The config without its training, and without the shadow pools, which only a trainer listens to.

    Other `rewards` take the place of all its own, and of its pools and manager.
    """
    settings, scoring = config.settings, config.scoring
    if rewards is None:
        rewards = {name: reward for pool in config.pools if not pool.shadow for name, reward in pool.rewards.items()}
        scoring = scoring.model_copy(
            update={"pools": {n: pool for n, pool in scoring.pools.items() if not pool.shadow}}
        )
    else:
        scoring = type(scoring)()
    return Config(settings.model_copy(update={"trainer": None, "rewards": rewards, "scoring": scoring}), config.path)


async def start_servers(config: Config, supervisor: Supervisor) -> Config:
    """Launch the replicas that have no URL, wait until they are healthy, and return the config with their URLs."""
    rewards, waiting = dict(config.rewards), list[str]()
    for name, reward in config.rewards.items():
        if (server := reward.server) is None or server.urls:
            continue
        if not server.command or not shutil.which(server.command[0]):
            raise InputError(f"rewards.{name}.server.command: there is no program {server.command[:1]}. Install vLLM")
        ports = _free_ports(server.replicas)
        for replica, port in enumerate(ports):
            command = [*server.command, server.model, "--served-model-name", server.model, "--host", "127.0.0.1"]
            command += ["--port", str(port), *(["--runner", "pooling"] if reward.use == "model" else []), *server.args]
            environment = {**os.environ, **device_environment(server.devices, replica)}
            supervisor.start(f"server of the reward {name!r}", command, environment, restart=True, quiet=True)
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        rewards[name], waiting = (
            reward.model_copy(update={"server": server.model_copy(update={"urls": urls})}),
            waiting + urls,
        )
    if waiting:
        supervisor.show(f"Waiting for the model servers at {', '.join(waiting)}.")
        await together(*map(_until_healthy, waiting))
    return Config(config.settings.model_copy(update={"rewards": rewards}), config.path)


async def start_workers(config: Config, broker: Broker, supervisor: Supervisor, default_workers: int = 1) -> None:
    """Start each pool's workers, and wait until they have loaded their rewards.

    They get their settings through the environment, so that no secret is written to a file or a command line.
    """
    sections = config.settings.model_dump(
        mode="json", exclude_unset=True, exclude_none=True, exclude={"output", "model"}
    )
    sections["rewards"] = {name: reward.model_dump(mode="json") for name, reward in config.rewards.items()}
    sections["redis"] = {"url": broker.url, "lease": config.redis.lease}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    for name, value in sections.items():
        environment[ENV_PREFIX + name.upper()] = json.dumps(value) if isinstance(value, dict) else str(value)

    started = []
    for pool in config.pools:
        is_chosen = "workers" in pool.settings.model_fields_set or pool.runs_a_model
        count = pool.settings.workers if is_chosen else default_workers
        threads = thread_environment(max(1, usable_cores() // count) if pool.runs_a_model else 1)
        for replica in range(count):
            options = ["--pool", pool.name, "--replica", str(replica), "--search", str(search_path(config)[0])]
            started.append(supervisor.start_role("reward-worker", [os.devnull], environment | threads, options))
    await together(*(worker.ready.wait() for worker in started))


def search_path(config: Config) -> Sequence[str]:
    """Where a reward's module may be, if it is not installed."""
    return [str(Path(config.path).absolute().parent), os.getcwd()]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


async def _until_healthy(url: str) -> None:
    import aiohttp

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{url}/health") as response:
                    if response.status == 200:
                        return
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
