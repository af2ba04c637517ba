"""Running a rollout: the row's agent holds a conversation with the policy, which becomes a trajectory."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from agent_workers.agents import Agent
from agent_workers.conversation import Conversation
from agent_workers.formatting.chat_format import ChatFormat
from agent_workers.gateway.access import GatewayAccess
from agent_workers.gateway.server import Gateway
from agent_workers.generation import Generate, GenerationRequest
from agent_workers.hosting.timeouts import LoopWatchdog
from agent_workers.loops.crashes import AgentCrash
from agent_workers.recording.rollout_state import RolloutState, seed_of
from agent_workers.recording.transcript import Transcript
from agent_workers.trajectories import failed_trajectory, to_trajectory
from infra.errors import InputError, RunError, Unavailable
from infra.messages.types import Row, SampleMeta, Trajectory
from infra.models.chat import PromptEncoder
from infra.settings.agents import agent_of
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import race
from infra.usercode import describe


class RolloutRunner:
    """The part of an agent worker that runs agent loops. Any number of rollouts may run at once."""

    def __init__(
        self,
        config: Config,
        broker: Broker,
        encoder: PromptEncoder,
        search: Sequence[str],
        on_outage: Callable[[str], None],
    ) -> None:
        """Load the agents. `search` lists the folders in which their modules may be."""
        self._config = config
        self._format = ChatFormat(encoder)
        self._watchdog = LoopWatchdog()
        self._agents = {name: Agent(name, agent, broker, search, on_outage) for name, agent in config.agents.items()}
        self._gateway = Gateway(config.rollout.gateway) if config.settings.agents else None
        self._folder = config.path.absolute().parent
        self._on_outage = on_outage

    async def serve(self) -> None:
        """Serve the gateway, and enforce the loops' time-outs, until cancelled. `run` needs both."""
        try:
            await race(self._watchdog.serve(), *([self._gateway.serve()] if self._gateway else []))
        finally:
            await asyncio.gather(*(agent.close() for agent in self._agents.values()))

    async def run(self, meta: SampleMeta, row: Row, generate: Generate) -> Trajectory:
        """Run one rollout, and return its trajectory.

        An error in the loop gives a failed trajectory, and `Unavailable` starts the rollout again. Only a RunError,
        which means that no rollout could succeed, is raised.
        """
        try:
            agent = self._agents[agent_of(row, self._config.settings)]
        except InputError as error:
            return failed_trajectory(meta, row, None, str(error))
        while True:
            async with agent.slot:
                chat = self._new_conversation(meta, row, generate)
                outcome = await self._run_loop(agent, chat)
            if not isinstance(outcome, Unavailable):
                break
            self._on_outage(f"agent {agent.name!r}: {outcome}")
            await asyncio.sleep(outcome.delay)
        if isinstance(outcome, RunError):
            raise outcome
        try:
            return _trajectory_of(agent.name, meta, chat, outcome)
        except (TypeError, ValueError) as error:
            return failed_trajectory(meta, row, chat, f"agent {agent.name!r}: {error}")

    async def _run_loop(self, agent: Agent, chat: Conversation) -> Any:
        """Return what the loop returns or raises. The conversation's API keys end with the loop."""
        if (access := chat._gateway) is None:
            return await self._watchdog.run(lambda: agent(chat), agent.timeout, agent.waits)

        def start() -> Awaitable[Any]:
            access.adopt_task()
            return agent(chat)

        try:
            outcome = await self._watchdog.run(start, agent.timeout, agent.waits)
        finally:
            access.close()
        # Whatever the agent has made of a reply that it did not get, the backend's fault must not become a reward.
        return max(access.backend_errors, key=lambda error: isinstance(error, RunError), default=outcome)

    def _new_conversation(self, meta: SampleMeta, row: Row, generate: Generate) -> Conversation:
        rollout, encoder = self._config.rollout, self._format.encoder
        defaults = GenerationRequest(
            prompt=(),
            seed=None,
            max_tokens=rollout.max_new_tokens,
            stop=rollout.stop,
            policy_version=meta.policy_version,
            priority=meta.step,
        )
        transcript = Transcript(self._format, encoder.chat(row.prompt), is_plain_text=isinstance(row.prompt, str))
        seed = None if meta.is_greedy else f"{self._config.seed}/{meta.id}"
        # An evaluation's prompt has the same number at every step, so it meets the same environment each time.
        group_seed = seed_of(f"{self._config.seed}/{meta.kind} {meta.number}") % 2**31
        state = RolloutState(row, generate, defaults, encoder.context, self._folder, group_seed)
        access = GatewayAccess(self._gateway, state, self._format) if self._gateway else None
        return Conversation(state, transcript, seed, access)


def _trajectory_of(agent_name: str, meta: SampleMeta, chat: Conversation, outcome: Any) -> Trajectory:
    """Return the trajectory of a loop that has returned or raised `outcome`. Raises as `to_trajectory` does."""
    if not isinstance(outcome, BaseException):
        return to_trajectory(meta, chat, outcome)
    row, prefix = chat._state.row, f"agent {agent_name!r}: "
    if not isinstance(outcome, AgentCrash):
        trace = "".join(traceback.format_exception(outcome))[-8000:] if outcome.__traceback__ else None
        return failed_trajectory(meta, row, chat, f"{prefix}{describe(outcome):.1000}", trace)
    if outcome.reward is None or not chat._state.turns:
        return failed_trajectory(meta, row, chat, f"{prefix}{outcome}", outcome.details)
    # The reward `environment` then agrees with the sample's reward.
    chat._state.turn_rewards.clear()
    chat.evidence["reward"] = outcome.reward
    return replace(to_trajectory(meta, chat, "error"), fixed_reward=outcome.reward, error=f"{prefix}{outcome}")
