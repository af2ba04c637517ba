"""The state of one rollout. Every reply of the policy goes through it, from `Conversation` or from the gateway."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from agent_workers.generation import Generate, GenerationRequest
from agent_workers.hosting.timeouts import timeout_paused
from agent_workers.recording.transcript import Reply, Transcript
from infra.messages.types import Row

MAX_REPLIES = 1000


class PolicyTurn(NamedTuple):
    """A reply, with the transcript that ends in it."""

    transcript: Transcript
    reply: Reply


@dataclass(slots=True)
class RolloutState:
    """The state of one rollout, which its conversation shares with all forks and gateway requests."""

    row: Row
    generate: Generate
    request_defaults: GenerationRequest
    """The request for each reply is a copy of this one, with a prompt and a seed."""
    context: int | None
    """The most tokens that a conversation may have."""
    folder: Path = field(default_factory=Path)
    """The config's folder."""
    group_seed: int = 0
    """A number that the samples of a group share."""
    evidence: dict[str, Any] = field(default_factory=dict)
    turns: list[PolicyTurn] = field(default_factory=list)
    """The replies that are trained on, in the order in which they ended."""
    turn_rewards: dict[int, float] = field(default_factory=dict)
    """What the loop has given to `chat.reward`, by the index in `turns`."""
    policy_versions: list[int] = field(default_factory=list)
    """The policy version of each reply so far, also of those in forks."""
    replies_requested: int = 0

    def request_for(
        self, transcript: Transcript, seed: str | None, max_tokens: int, stop: Sequence[str]
    ) -> GenerationRequest:
        """Return the request for a transcript's next reply. Its `max_tokens` is below 1 if the context is full.

        `seed` is a name for the reply's random draws, or None for greedy decoding.
        """
        prompt = transcript.next_prompt()
        limit = max_tokens if self.context is None else min(max_tokens, self.context - len(prompt))
        number = None if seed is None else seed_of(seed)
        return replace(self.request_defaults, prompt=prompt, seed=number, max_tokens=limit, stop=stop)

    def count_request(self) -> None:
        """Count a request for a reply. Raises RuntimeError beyond the limit."""
        if self.replies_requested >= MAX_REPLIES:
            raise RuntimeError(f"the loop has asked for more than {MAX_REPLIES} replies for one sample")
        self.replies_requested += 1

    async def take_turn(
        self, transcript: Transcript, request: GenerationRequest, *, is_trained: bool
    ) -> PolicyTurn | None:
        """Sample the transcript's next reply. The result is None if the context is full."""
        with timeout_paused():
            if request.max_tokens < 1:
                await asyncio.sleep(0)  # A loop that asks again and again must not block the other loops.
                return None
            completion = await self.generate(request)
        if not completion.ids:
            return None
        self.policy_versions.append(completion.policy_version)
        turn = PolicyTurn(*transcript.with_reply(request.prompt, completion, request.stop))
        if is_trained:
            self.turns.append(turn)
        return turn


def seed_of(name: str) -> int:
    """Return a seed of 64 bits that depends only on the name."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
