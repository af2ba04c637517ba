"""The dry run of generation in `check`. It runs the agents and calls the policy's servers, but loads no policy."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from infra.errors import RunError
from infra.messages.sample import Sample
from infra.messages.types import Row, SampleMeta
from infra.serving.transport import Transport
from infra.settings.config import Config
from infra.settings.schema import RedisSettings
from infra.streams.broker import Broker
from infra.tasks import race
from infra.terminal import printable
from rewardstream.launcher.console import show
from rewardstream.launcher.model_servers import check_program, start_servers
from rewardstream.launcher.redis_server import connected
from rewardstream.launcher.supervisor import Supervisor


def describe_replies(config: Config) -> None:
    """Print how the model's thoughts and tool calls are read, and warn of a form that cannot be read."""
    from agent_workers.replies import report
    from agent_workers.replies.reader import ReplyReader
    from infra.models.chat import PromptEncoder

    reader = ReplyReader(PromptEncoder(config.model.name, config.rollout).template)
    warnings = report.thought_warnings(reader, config.rollout.max_new_tokens)
    warnings += [report.UNREADABLE_CALLS] if reader.traits.has_unreadable_calls else []
    print(printable("\n".join(report.describe_reading(reader))))
    for warning in warnings:
        show(f"warning: {warning}.")


async def dry_run_agents(config: Config, made_up: Sequence[tuple[Row, str]]) -> list[Sample]:
    """Run each row's agent and return the samples. The agents' servers are real, and each reply is the row's text."""
    from agent_workers.generation import Completion, GenerationRequest
    from agent_workers.replies.reader import ReplyReader
    from agent_workers.rollout import RolloutRunner
    from infra.models.chat import PromptEncoder

    samples: list[Sample] = []
    crashes: list[Sample] = []
    encoder = PromptEncoder(config.model.name, config.rollout)
    reader = ReplyReader(encoder.template)
    outages: asyncio.Queue[str] = asyncio.Queue()

    async def run(runner: RolloutRunner, row: Row, text: str) -> None:
        ids: list[int] = []

        async def reply(request: GenerationRequest) -> Completion:
            nonlocal ids
            await asyncio.sleep(0)
            written = reader.traits.thoughts.closing + text if reader.opens_a_thought(request.prompt) else text
            ids = [*encoder.tokenizer(written, add_special_tokens=False)["input_ids"], encoder.tokenizer.eos_token_id]
            return Completion(ids, [0.0] * len(ids), "end")

        trajectory = await runner.run(SampleMeta(id="check", kind="train", step=1), row, reply)
        if trajectory.status == "failed":
            raise RunError(f"{trajectory.traceback or ''}{trajectory.error}")
        if trajectory.fixed_reward is None:
            samples.append(replace(trajectory.sample, extra={"completion_ids": ids, **row.extra}))
        else:
            crashes.append(trajectory.sample)
            show(f"warning: the made-up reply {text!r:.50} gets the agent's on_error. {trajectory.error}")

    async def fail_on_outage() -> None:
        raise RunError(f"an agent waits: {await outages.get()}")

    async def run_all(broker: Broker, servers: Supervisor) -> None:
        agents = (await start_servers(_without_reward_servers(config), servers)).settings.agents
        runner = RolloutRunner(config.changed(agents=agents), broker, encoder, config.search, outages.put_nowait)
        running = asyncio.gather(*(run(runner, row, text) for row, text in made_up))
        await race(running, runner.serve(), fail_on_outage())

    async with connected(config.changed(redis=RedisSettings()), None, show) as (broker, _), Supervisor(show) as servers:
        await race(run_all(broker, servers), servers.failure())
    print(f"agents: {len(samples)} conversations with made-up replies came to an end")
    return samples or crashes  # A crash's own rewards do not count, but they are better to try than none.


def made_up_tokens(sample: Sample) -> bytes:
    """Return packed tokens for a made-up sample, with as many sampled ids as its `token_count`."""
    from infra.messages.tokens import Tokens

    given = sample.extra.get("completion_ids")
    ids = list(islice(cycle(given if given and isinstance(given, list) else [0]), sample.token_count or 1))
    return Tokens.single_turn(ids[:1], ids, [0.0] * len(ids)).pack()


async def check_policy_servers(config: Config) -> None:
    """Check that the policy's servers can be launched, or that each of `rollout.urls` can have its weights updated."""
    if not config.rollout.urls:
        if config.rollout.traits.uses_servers:
            check_program("rollout", config.rollout.command)
        return
    from agent_workers.backends.vllm_control import check_control_routes

    async with Transport(config.rollout.api_key_env, timeout=None) as transport:
        for url in config.rollout.urls:
            await check_control_routes(transport, url)
            print(f"policy: {url.rstrip('/')} answers")


def _without_reward_servers(config: Config) -> Config:
    return config.changed(
        rewards={name: r.model_copy(update={"server": None}) for name, r in config.rewards.items()}, trainer=None
    )
