"""Launching vLLM: for the policy, and for the rewards and agents whose `server` has no URL."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import TypeVar

from infra.errors import InputError
from infra.settings.config import Config
from infra.settings.schema import AgentSettings, RewardSettings, ServerSettings
from infra.tasks import together
from rewardstream.launcher.cores import device_environment
from rewardstream.launcher.supervisor import Started, Supervisor

_HEALTH_CHECK_SECONDS = 0.5
_WATCH_SECONDS, _FAILED_CHECKS = 2.0, 5
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others as its maximum

User = TypeVar("User", RewardSettings, AgentSettings)


async def start_servers(config: Config, supervisor: Supervisor) -> Config:
    """Launch the rewards' and agents' replicas, wait until they are healthy, and return the config with their URLs.

    Those whose servers would be alike share them.
    """
    launched: dict[str, list[str]] = {}

    def served(key: str, user: User) -> User:
        if (server := user.server) is None or server.urls:
            return user
        flags = ["--served-model-name", server.model, *(["--runner", "pooling"] if user.use == "model" else [])]
        identity = repr((flags, server.command, server.args, server.replicas, server.devices))
        if identity not in launched:
            launched[identity] = _launch(f"{key}.server", server, flags, {}, supervisor)
        return user.model_copy(update={"server": server.model_copy(update={"urls": launched[identity]})})

    rewards = {name: served(f"rewards.{name}", reward) for name, reward in config.rewards.items()}
    agents = {name: served(f"agents.{name}", agent) for name, agent in config.settings.agents.items()}
    await until_healthy([url for urls in launched.values() for url in urls], supervisor)
    return config.changed(rewards=rewards, agents=agents)


def launch_policy(config: Config, supervisor: Supervisor, environment: Mapping[str, str]) -> list[str]:
    """Returns the URLs of the replicas, which are still starting. None are launched unless the config needs them."""
    rollout = config.rollout
    if rollout.backend != "vllm" or rollout.urls:
        return []
    flags, variables = ["--logprobs-mode", "processed_logprobs"], {**environment, "VLLM_SERVER_DEV_MODE": "1"}
    if rollout.max_length:
        flags += ["--max-model-len", str(rollout.max_length)]
    if config.mode.colocate and "cpu" not in rollout.devices:
        flags += ["--enable-sleep-mode"]
    if lora := config.trainer.lora:
        flags += ["--enable-lora", "--max-lora-rank", str(next((r for r in _LORA_RANKS if r >= lora.rank), lora.rank))]
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    given = rollout.model_dump(include={"replicas", "devices", "command", "args"})
    return _launch(
        "rollout", ServerSettings(model=config.model.name, **given), flags, variables, supervisor, config.seed % 2**20
    )


async def until_healthy(urls: Sequence[str], supervisor: Supervisor) -> None:
    if urls:
        supervisor.show(f"Waiting for the model servers at {', '.join(urls)}.")
        await together(*map(_until_healthy, urls))


def check_program(key: str, command: Sequence[str]) -> None:
    if not command or not shutil.which(command[0]):
        raise InputError(f"{key}.command: there is no program {list(command[:1])}. Install vLLM, or give `urls`")


def _launch(
    key: str,
    server: ServerSettings,
    flags: Sequence[str],
    variables: Mapping[str, str],
    supervisor: Supervisor,
    seed: int = 0,
) -> list[str]:
    """With more GPUs than replicas, each replica spreads its model over its share of them."""
    check_program(key, server.command)
    ports, share = _free_ports(server.replicas), max(1, len(server.devices) // server.replicas)
    for replica, port in enumerate(ports):
        command = [*server.command, server.model, "--host", "127.0.0.1", "--port", str(port), *flags]
        command += ["--seed", str(seed * server.replicas + replica)]  # or all would draw the same numbers
        command += ["--tensor-parallel-size", str(share)] * (share > 1) + server.args
        environment = {**os.environ, **variables, **device_environment(server.devices, replica, share)}
        started = supervisor.start(f"model server of `{key}`", command, environment, restart=True, quiet=True)
        supervisor.watch(_keep_healthy(f"http://127.0.0.1:{port}", started, supervisor))
    return [f"http://127.0.0.1:{port}" for port in ports]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


async def _until_healthy(url: str) -> None:
    while not await _is_healthy(url):
        await asyncio.sleep(_HEALTH_CHECK_SECONDS)


async def _keep_healthy(url: str, started: Started, supervisor: Supervisor) -> None:
    """When its engine has died, vLLM may linger without serving. Killed, it is started again."""
    while True:
        await _until_healthy(url)
        process, failures = started.process, 0
        while failures < _FAILED_CHECKS and started.process is process:
            await asyncio.sleep(_WATCH_SECONDS)
            failures = failures + 1 if await _is_healthy(url) is False else 0
        if started.process is process:
            supervisor.show(
                "\n".join([f"The model server at {url} has stopped serving. It last said:", *started.unheard])
            )
            started.signal(signal.SIGKILL)


async def _is_healthy(url: str) -> bool | None:
    """None if it does not answer in time, as it may not while it is busy."""
    import aiohttp

    try:
        async with aiohttp.request("GET", f"{url}/health", timeout=aiohttp.ClientTimeout(total=5)) as response:
            return response.status == 200
    except TimeoutError:
        return None
    except aiohttp.ClientError:
        return False
