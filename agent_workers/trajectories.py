"""Turning a rollout's conversation into its trajectory."""

from dataclasses import replace
from typing import Any

from agent_workers.conversation import Conversation
from agent_workers.recording.token_tree import to_tokens
from infra.messages.sample import Chat, Sample, sample_kwargs
from infra.messages.types import Row, SampleMeta, Trajectory
from infra.messages.values import MAX_CONTENT_BYTES, TOO_DEEP, TOO_LARGE, is_too_deep, pack, unpack

_ROOM_FOR_THE_ERROR = 2**16


def to_trajectory(meta: SampleMeta, chat: Conversation, returned: Any) -> Trajectory:
    """Return the trajectory of a finished conversation. `returned` is what its loop returned.

    Raises ValueError or TypeError if the conversation cannot be trained on or stored.
    """
    state = chat._state
    if not state.turns:
        raise ValueError(
            "it ended without a reply to train on. Await chat.generate() or call the gateway, and not only in forks"
        )
    if is_too_deep(state.evidence):
        raise ValueError(f"its evidence {TOO_DEEP}")
    if not all(isinstance(key, str) for key in state.evidence):
        raise ValueError("the keys of its evidence must be text")
    exchanges = [turn.transcript.last_exchange for turn in state.turns if turn.transcript.last_exchange]
    tokens = to_tokens(exchanges)
    reply = state.turns[-1].reply
    rewards = [state.turn_rewards.get(turn, 0.0) for turn in range(len(state.turns))]
    sample = _sample(
        state.row,
        **_conversation_fields(chat),
        evidence=unpack(pack(state.evidence)),
        turn_rewards=rewards if state.turn_rewards else None,
        token_count=len(tokens.log_probs),
        reply_lengths=[len(exchange.completion.ids) for exchange in exchanges],
        stop_reason=returned if isinstance(returned, str) and returned else reply.stop_reason,
        step=meta.step,
    )
    if len(pack(sample_kwargs(sample))) > MAX_CONTENT_BYTES:
        raise ValueError(f"the conversation with its branches and evidence {TOO_LARGE}")
    if len(packed := tokens.pack()) > MAX_CONTENT_BYTES:
        raise ValueError(f"the tree of its {len(tokens.ids):,} tokens {TOO_LARGE}")
    return Trajectory(meta=replace(meta, policy_version=min(state.policy_versions)), sample=sample, tokens=packed)


def failed_trajectory(
    meta: SampleMeta, row: Row, chat: Conversation | None, error: str, trace: str | None = None
) -> Trajectory:
    """Return a failed trajectory, with the conversation so far unless that is too large.

    It keeps its row, so that the prompt can be tried again once the loop is fixed.
    """
    sample = _sample(row)
    if chat and chat._state.turns:
        whole = _sample(row, **_conversation_fields(chat), stop_reason="error")
        sample = whole if len(pack(sample_kwargs(whole))) < MAX_CONTENT_BYTES - _ROOM_FOR_THE_ERROR else sample
    return Trajectory(meta=meta, status="failed", sample=sample, error=error, traceback=trace)


def _conversation_fields(chat: Conversation) -> dict[str, Any]:
    """Return the fields of a sample that hold the last reply, its conversation, and all other conversations."""
    transcripts = {turn.transcript.last_exchange: turn.transcript for turn in chat._state.turns}
    if chat._transcript.last_exchange:  # The loop may have added messages after its last reply.
        transcripts[chat._transcript.last_exchange] = chat._transcript
    continued = {exchange.previous for exchange in transcripts if exchange}
    branches: list[Chat] = [each.messages for exchange, each in transcripts.items() if exchange not in continued]
    reply = chat._state.turns[-1].reply
    return {
        "response": reply.text,
        "starts_in_thought": reply.starts_in_thought,
        "messages": branches[-1],
        "branches": branches,
    }


def _sample(row: Row, **more: Any) -> Sample:
    return Sample(
        prompt=row.prompt, ground_truth=row.ground_truth, data_source=row.data_source, extra=row.extra, **more
    )
