"""What `check` tries of generation, without a policy: the agents, with made-up replies, and the policy's servers."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from infra.errors import RunError
from infra.messages.sample import Sample
from infra.messages.types import Row, Ticket
from infra.serving.replicas import Replica
from infra.serving.transport import Request, Transport
from infra.settings.config import Config
from infra.settings.schema import RedisSettings
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream.launcher.display import show
from rewardstream.launcher.model_servers import check_program, start_servers
from rewardstream.launcher.server import connected
from rewardstream.launcher.supervisor import Supervisor

_PATIENCE = 10.0


async def rehearse(config: Config, made_up: Sequence[tuple[Row, str]]) -> list[Sample]:
    """Run each row's agent, with its real servers, and a model that always replies with the given text."""
    from agent_workers.generation import Completion
    from agent_workers.rollout import Rollouts
    from infra.models.chat import PromptEncoder

    encoder, samples = PromptEncoder(config.model.name, config.rollout), list[Sample]()
    outages: asyncio.Queue[str] = asyncio.Queue()

    async def run(rollouts: Rollouts, row: Row, text: str) -> None:
        ids = [*encoder.tokenizer(text, add_special_tokens=False)["input_ids"], encoder.tokenizer.eos_token_id]

        async def reply(_: object) -> Completion:
            await asyncio.sleep(0)
            return Completion(ids, [0.0] * len(ids), "end")

        trajectory = await rollouts.run(Ticket(id="check", kind="train", step=1), row, reply)
        if trajectory.error:
            raise RunError(f"{trajectory.traceback or ''}{trajectory.error}")
        samples.append(replace(trajectory.sample, extra={"completion_ids": ids, **row.extra}))

    async def give_up() -> None:
        raise RunError(f"an agent waits: {await outages.get()}")

    async def run_all(broker: Broker, servers: Supervisor) -> None:
        agents = (await start_servers(_without_reward_servers(config), servers)).settings.agents
        rollouts = Rollouts(config.changed(agents=agents), broker, encoder, config.search, outages.put_nowait)
        running = asyncio.gather(*(run(rollouts, row, text) for row, text in made_up))
        await race(running, rollouts.serve(), give_up())

    async with connected(config.changed(redis=RedisSettings()), None, show) as (broker, _), Supervisor(show) as servers:
        await race(run_all(broker, servers), servers.failure())
    print(f"agents: {len(samples)} conversations with made-up replies came to an end")
    return samples


async def check_policy_servers(config: Config) -> None:
    """Raises RunError unless each answers on the routes by which weights are updated."""
    if not config.rollout.urls:
        if config.rollout.backend == "vllm":
            check_program("rollout", config.rollout.command)
        return
    from agent_workers.backends.replica import advice_on

    transport = Transport(config.rollout.api_key_env, timeout=None)
    try:
        for replica in map(Replica, config.rollout.urls):
            for path in ("/v1/models", "/weight_info"):
                asking = asyncio.ensure_future(transport.exchange(replica, Request("GET", path, b"")))
                await race(asking, asyncio.sleep(_PATIENCE))
                if asking.cancelled() or (reply := asking.result()) is None:
                    raise RunError(f"rollout.urls: {replica.url} does not answer")
                if reply.status != 200:
                    advice = advice_on(reply.status, path)
                    raise RunError(f"rollout.urls: {replica.url}{path} {transport.describe(reply)}. {advice}")
            print(f"policy: {replica.url} answers")
    finally:
        await transport.close()


def _without_reward_servers(config: Config) -> Config:
    return config.changed(
        rewards={name: r.model_copy(update={"server": None}) for name, r in config.rewards.items()}, trainer=None
    )
