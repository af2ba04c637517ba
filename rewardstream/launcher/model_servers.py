"""Launches vLLM servers: for the policy, and for each reward or agent whose `server` has no `urls`."""

import contextlib
import os
import shutil
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from infra.errors import InputError
from infra.settings.builtin_rewards import reward_traits
from infra.settings.config import Config
from infra.settings.schema import AgentSettings, RewardSettings, ServerSettings
from infra.streams.broker import Broker
from infra.tasks import gather_or_cancel
from rewardstream.launcher.cores import device_environment
from rewardstream.launcher.gpu_memory import GpuUsage, gpus_per_replica
from rewardstream.launcher.health import ColocatedRestart, keep_healthy, until_it_serves
from rewardstream.launcher.supervisor import Supervisor

ServerUser = TypeVar("ServerUser", RewardSettings, AgentSettings)


@dataclass(frozen=True)
class _ServerPlan:
    """The description of how to start the replicas of one model."""

    key: str
    """The config key of the server, for messages."""
    server: ServerSettings
    flags: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0


async def start_servers(config: Config, supervisor: Supervisor) -> Config:
    """Launch the rewards' and agents' servers, wait until they are healthy, and return the config with their URLs.

    Rewards and agents whose servers would be launched alike share one set of replicas.
    """
    launched = {identity: _start(plan, config, supervisor) for identity, plan in _plans_of_users(config).items()}

    def with_urls(user: ServerUser) -> ServerUser:
        if (server := user.server) is None or server.urls:
            return user
        urls = launched[_identity(server, user.use)]
        return user.model_copy(update={"server": server.model_copy(update={"urls": urls})})

    await until_healthy([url for urls in launched.values() for url in urls], supervisor)
    return config.changed(
        rewards={name: with_urls(reward) for name, reward in config.rewards.items()},
        agents={name: with_urls(agent) for name, agent in config.settings.agents.items()},
    )


def launch_policy(config: Config, supervisor: Supervisor, environment: Mapping[str, str], broker: Broker) -> list[str]:
    """Launch the policy's replicas, if the config needs any, and return their URLs while they are still starting."""
    if (server := _policy_server(config)) is None:
        return []
    from infra.models.pretrained import Pretrained  # These import transformers, which is slow.
    from infra.models.vllm_flags import model_flags

    model = Pretrained(config.model.name)
    flags = [*model_flags(model, config.rollout, config.trainer.lora), "--logprobs-mode", "processed_logprobs"]
    variables = {**environment, "VLLM_SERVER_DEV_MODE": "1"}
    if config.mode.colocate and "cpu" not in server.devices:
        flags += ["--enable-sleep-mode"]
    if config.trainer.lora:
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    server = server.model_copy(update={"model": model.base})
    plan = _ServerPlan("rollout", server, flags, variables, config.seed % 2**20)
    return _start(plan, config, supervisor, broker if config.mode.colocate else None)


async def until_healthy(urls: Sequence[str], supervisor: Supervisor) -> None:
    if urls:
        supervisor.show(f"Waiting for the model servers at {', '.join(urls)}.")
        await gather_or_cancel(*map(until_it_serves, urls))


def check_program(key: str, command: Sequence[str]) -> None:
    """Raise InputError if the command that launches the server at this config key is not installed."""
    if not command or not shutil.which(command[0]):
        raise InputError(f"{key}.command: there is no program {list(command[:1])}. Install vLLM, or give `urls`")


def _policy_server(config: Config) -> ServerSettings | None:
    """Return the server to launch for the policy, or None if none is needed."""
    if (
        not (config.settings.trainer and config.settings.model)
        or not config.rollout.traits.uses_servers
        or config.rollout.urls
    ):
        return None
    given = config.rollout.model_dump(include={"replicas", "devices", "command", "args"})
    return ServerSettings(model=config.model.name, **given)


def _plans_of_users(config: Config) -> dict[str, _ServerPlan]:
    """Return the servers to launch for the rewards and the agents, by their identities."""
    users: dict[str, RewardSettings | AgentSettings] = {
        **{f"rewards.{name}": reward for name, reward in config.settings.rewards.items()},
        **{f"agents.{name}": agent for name, agent in config.settings.agents.items()},
    }
    plans: dict[str, _ServerPlan] = {}
    for key, user in users.items():
        if (server := user.server) and not server.urls:
            plans.setdefault(_identity(server, user.use), _plan(f"{key}.server", server, user.use, config))
    return plans


def _plan(key: str, server: ServerSettings, use: str, config: Config) -> _ServerPlan:
    """Return the plan for the server of the reward or agent that `use` names."""
    traits = reward_traits(use)
    flags = ["--runner", "pooling"] if traits.is_classifier else []
    if traits.is_teacher:
        from infra.models.pretrained import Pretrained  # These import transformers, which is slow.
        from infra.models.vllm_flags import teacher_flags

        model = Pretrained(server.model, f"{key}.model")
        flags += teacher_flags(model, config.rollout)
        server = server.model_copy(update={"model": model.base})
    return _ServerPlan(key, server, ["--served-model-name", server.model, *flags])


def _identity(server: ServerSettings, use: str) -> str:
    """Return a text that is equal for two servers exactly if they would be launched alike."""
    traits = reward_traits(use)
    kind = traits.is_classifier, traits.is_teacher
    return repr((server.model, kind, server.command, server.args, server.replicas, server.devices))


def _start(plan: _ServerPlan, config: Config, supervisor: Supervisor, colocated: Broker | None = None) -> list[str]:
    """Start a plan's replicas, and return their URLs.

    If there are more GPUs than replicas, each replica spreads its model over its share of the GPUs. With the broker
    `colocated`, a replica is restarted only while the trainer has granted the device to generation.
    """
    server = plan.server
    check_program(plan.key, server.command)
    all_servers = [other.server for other in _plans_of_users(config).values()]
    if policy_server := _policy_server(config):
        all_servers.append(policy_server)
    gpu_usage = GpuUsage.of(config, all_servers)
    gpus = gpus_per_replica(server)
    urls = []
    for replica, port in enumerate(_free_ports(server.replicas)):
        url = f"http://127.0.0.1:{port}"
        urls.append(url)
        command = [*server.command, server.model, "--host", "127.0.0.1", "--port", str(port)]
        command += [*gpu_usage.memory_flags(server, replica), *plan.flags]
        command += ["--seed", str(plan.seed * server.replicas + replica)]  # Otherwise all would sample alike.
        if gpus > 1:
            command += ["--tensor-parallel-size", str(gpus)]
        command += server.args  # The user's flags come last, since vLLM takes the later of two equal flags.
        environment = {**os.environ, **plan.variables, **device_environment(server.devices, replica, gpus)}
        child = supervisor.start(f"model server of `{plan.key}`", command, environment, restart=True, quiet=True)
        supervisor.watch(keep_healthy(url, child, supervisor))
        if colocated:
            restart = ColocatedRestart(url, config, colocated)
            child.before_restart = restart.wait
            supervisor.watch(restart.serve())
    return urls


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
