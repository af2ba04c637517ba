"""The conversation that an agent loop holds with the policy.

Users see the public members of `Conversation`. Its private members are also used by `trajectories.py`, by `Tools` and
by the built-in loops.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

from agent_workers.generation import GenerationRequest
from agent_workers.recording.rollout_state import RolloutState
from agent_workers.recording.transcript import Reply, Transcript
from infra.messages.sample import Chat

if TYPE_CHECKING:  # This is slow to import, and users' code imports this module.
    from agent_workers.gateway.access import GatewayAccess

_ROLES = ("user", "tool", "system", "assistant")


class Conversation:
    """A conversation with the policy, which becomes one sample. An agent loop is an async function that takes one:

        async def think_twice(chat: Conversation) -> None:
            first = await chat.generate()
            chat.add("user", "Check that, and answer again.")
            await chat.generate()
            chat.evidence["first"] = first.text

    Every reply is trained on, and nothing else is. A word that the loop returns is the sample's `stop_reason`.
    """

    def __init__(
        self,
        state: RolloutState,
        transcript: Transcript,
        seed: str | None,
        gateway: "GatewayAccess | None" = None,
        is_fork: bool = False,
    ) -> None:
        """Agent workers create this object. A loop only receives it, or forks it."""
        self._state = state
        self._transcript = transcript
        self._seed = seed
        self._is_fork = is_fork
        self._gateway = gateway
        self._replies = 0
        self._forks = 0
        self._generating = False

    @property
    def messages(self) -> Chat:
        """A copy of the conversation so far."""
        return copy.deepcopy(self._transcript.messages)

    @property
    def evidence(self) -> dict[str, Any]:
        """A dictionary for plain values, which reaches the rewards as `sample.evidence`. Forks share it."""
        return self._state.evidence

    @cached_property
    def extra(self) -> dict[str, Any]:
        """The row's other columns. Each conversation has a copy of its own."""
        return copy.deepcopy(self._state.row.extra)

    @cached_property
    def ground_truth(self) -> Any:
        return copy.deepcopy(self._state.row.ground_truth)

    @property
    def data_source(self) -> str | None:
        return self._state.row.data_source

    @property
    def base_url(self) -> str:
        """The URL of the gateway, which serves the policy to clients of OpenAI's and Anthropic's APIs."""
        return self._gateway_access().base_url

    @cached_property
    def api_key(self) -> str:
        """The key with which requests to the gateway belong to this conversation. It ends with the rollout."""
        return self._issue_key()

    def reward(self, value: float) -> None:
        """Add a number to the latest reply's reward, for the reward `environment`. In a fork, this has no effect."""
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, Real) or not math.isfinite(number):
            raise ValueError(f"a reward must be a finite number, not {value!r:.60}")
        if self._is_fork:
            return
        if not self._state.turns:
            raise RuntimeError("a reward is for the latest reply, and the model has not replied yet")
        rewards, turn = self._state.turn_rewards, len(self._state.turns) - 1
        rewards[turn] = rewards.get(turn, 0.0) + float(number)

    def add(self, role: str, content: str) -> None:
        """Add a message that is not trained on.

        The model continues an assistant's message that comes last. After a reply that has not ended, such a message
        is part of that reply.
        """
        self._check_idle()
        if role not in _ROLES or not isinstance(content, str):
            raise TypeError(
                f"add takes one of the roles {', '.join(_ROLES)}, and text. It got {role!r}, {content!r:.60}"
            )
        self._transcript = self._transcript.with_message(role, content.encode(errors="replace").decode())

    async def generate(self, *, max_tokens: int | None = None, stop: str | Sequence[str] | None = None) -> Reply:
        """Have the model write its next reply. The defaults are `rollout.max_new_tokens` and `rollout.stop`."""
        self._check_idle()
        state = self._state
        request = self._next_request(max_tokens, stop)
        state.count_request()
        self._generating = True
        try:
            turn = await state.take_turn(self._transcript, request, is_trained=not self._is_fork)
        finally:
            self._generating = False
        if turn:
            self._transcript = turn.transcript
            self._replies += 1
            return turn.reply
        if not self._transcript.last_exchange:
            raise ValueError(f"the prompt's {len(request.prompt)} tokens leave no room for the response in the context")
        if not self._is_fork:
            last = state.turns[-1]
            state.turns[-1] = last._replace(reply=replace(last.reply, stop_reason="length"))
        return Reply("", "length")

    def fork(self) -> "Conversation":
        """Return a copy that goes on by itself, with random draws of its own. A fork's replies are not trained on."""
        self._forks += 1
        seed = self._seed and f"{self._seed}/fork {self._forks}"
        return Conversation(self._state, self._transcript, seed, self._gateway, is_fork=True)

    def _gateway_access(self) -> "GatewayAccess":
        if self._gateway is None:
            raise RuntimeError("only a config with `agents` has a gateway")
        return self._gateway

    def _issue_key(self, only_model: str | None = None) -> str:
        return self._gateway_access().issue_key(self._seed, is_trained=not self._is_fork, only_model=only_model)

    def _offer_tools(self, tools: Sequence[dict[str, Any]]) -> None:
        if self._transcript.last_exchange and list(tools) != list(self._transcript.tools):
            raise RuntimeError("the tools are described in the prompt, so they cannot change after the first reply")
        self._transcript = replace(self._transcript, tools=tools)

    def _next_request(self, max_tokens: int | None, stop: str | Sequence[str] | None) -> GenerationRequest:
        """Check the arguments of `generate`, and return the request for the next reply."""
        defaults = self._state.request_defaults
        strings = defaults.stop if stop is None else [stop] if isinstance(stop, str) else list(stop)
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise ValueError(f"max_tokens must be a whole number above 0, not {max_tokens!r}")
        if not all(string and isinstance(string, str) for string in strings):
            raise ValueError(f"stop must be strings that are not empty, not {stop!r:.60}")
        seed = self._seed and (f"{self._seed}/{self._replies}" if self._replies else self._seed)
        return self._state.request_for(self._transcript, seed, max_tokens or defaults.max_tokens, strings)

    def _check_idle(self) -> None:
        if self._generating:
            raise RuntimeError("the conversation is waiting for a reply. To go on in several ways at once, fork it")
