"""Answering the gateway's requests for one API key, with replies that become part of a rollout."""

import asyncio
import secrets
from collections.abc import Awaitable, Sequence
from contextvars import Context
from dataclasses import dataclass, replace

from agent_workers.formatting.chat_format import ChatFormat
from agent_workers.gateway.history import History
from agent_workers.gateway.messages import canonical, for_template
from agent_workers.gateway.types import ChatMessage, ChatRequest, ChatResult, ContextFull, GatewayError, Problem
from agent_workers.generation import GenerationRequest
from agent_workers.recording.rollout_state import PolicyTurn, RolloutState
from agent_workers.recording.transcript import Transcript
from infra.messages.thoughts import split_thoughts

_MAX_CALLS = 128


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyTerms:
    """The terms on which one API key gets its replies."""

    seed: str | None
    """A name for the random draws of the key's replies, or None for greedy decoding."""
    is_trained: bool
    only_model: str | None = None
    """If this is set, a request that names another model is refused."""


@dataclass(slots=True)
class _Attempt:
    """The answer to one request, which may still be under way."""

    task: asyncio.Task[ChatResult | GatewayError]
    recipients: int = 0
    """How many clients have got the answer, or still wait for it."""

    @property
    def has_failed(self) -> bool:
        return self.task.done() and (self.task.cancelled() or isinstance(self.task.result(), GatewayError))

    async def result(self) -> ChatResult:
        try:
            await asyncio.wait([self.task])
        except asyncio.CancelledError:
            self.recipients -= 1
            raise
        outcome = _rollout_has_ended() if self.task.cancelled() else self.task.result()
        if isinstance(outcome, GatewayError):
            raise outcome
        return outcome


class RolloutEndpoint:
    """The `PolicyEndpoint` behind one API key of a rollout."""

    def __init__(self, state: RolloutState, form: ChatFormat, terms: KeyTerms, task_context: Context) -> None:
        """`task_context` is the agent loop's, so that the loop's time-out pauses while a reply is generated."""
        self.model = terms.only_model or form.encoder.name
        self.backend_errors: dict[bytes, Exception] = {}
        """Why generation has failed, by the digest of each request that has not been answered since."""
        self.replies: list[ChatMessage] = []
        """The replies in the form that the agent received: split into text, thoughts and tool calls."""
        self._state = state
        self._format = form
        self._terms = terms
        self._task_context = task_context
        self._history = History()
        self._attempts: dict[bytes, list[_Attempt]] = {}
        self._replies_started = 0
        self._conversations: dict[str, tuple[ChatMessage, ...]] = {}
        self._known_messages: dict[tuple[str, str, str], ChatMessage] = {}
        self._is_closed = False

    def reply_to(self, request: ChatRequest, digest: bytes, *, is_retry: bool) -> Awaitable[ChatResult]:
        earlier = [attempt for attempt in self._attempts.get(digest, ()) if is_retry and not attempt.has_failed]
        if earlier:  # Of several equal requests, the retry belongs to one whose reply nobody has got.
            attempt = min(reversed(earlier), key=lambda attempt: attempt.recipients)
        else:
            attempt = self._start(request, digest)
            self._attempts.setdefault(digest, []).append(attempt)
        attempt.recipients += 1
        return attempt.result()

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self._prepare(request)[1].prompt)

    def conversation_of(self, result_id: str) -> tuple[ChatMessage, ...] | None:
        return self._conversations.get(result_id)

    def close(self) -> None:
        """Cancel the replies that are under way, and refuse further requests."""
        self._is_closed = True
        for attempts in self._attempts.values():
            for attempt in attempts:
                attempt.task.cancel()

    def _start(self, request: ChatRequest, digest: bytes) -> _Attempt:
        request = replace(request, messages=tuple(map(self._first_copy, request.messages)))
        transcript, generation = self._prepare(request)
        if generation.max_tokens < 1:
            raise ContextFull(len(generation.prompt), self._state.context or 0)
        try:
            self._state.count_request()
        except RuntimeError as error:
            raise GatewayError(Problem.INVALID_REQUEST, str(error)) from None
        self._replies_started += 1
        answering = self._answer(request, digest, transcript, generation)
        return _Attempt(asyncio.create_task(answering, context=self._task_context.copy()))

    def _prepare(self, request: ChatRequest) -> tuple[Transcript, GenerationRequest]:
        """Check a request, and return its transcript and what to ask the backend for."""
        messages, traits = canonical(request.messages), self._format.reader.traits
        self._check(request, messages)
        found = self._history.find(request.tools, messages)
        if messages[-1].reasoning and not (found and found.length == len(messages)):
            problem = "the last message is to be continued, so its thoughts must be in its text, in <think> tags"
            raise GatewayError(Problem.INVALID_REQUEST, problem, "messages")
        if found:
            transcript = found.transcript.with_messages(for_template(messages, found.length, traits))
            generation = self._generation_for(request, transcript)
            # If the context is full of thoughts that the agent has dropped, the request may still fit as a branch.
            if generation.max_tokens > 0 or found.length == len(messages):
                return transcript, generation
        chat = self._format.encoder.chat(for_template(messages, 0, traits))
        transcript = Transcript(self._format, chat, has_added_messages=True, tools=request.tools)
        return transcript, self._generation_for(request, transcript)

    def _generation_for(self, request: ChatRequest, transcript: Transcript) -> GenerationRequest:
        defaults = self._state.request_defaults
        seed = self._terms.seed and f"{self._terms.seed}/request {self._replies_started}"
        max_tokens = min(request.max_tokens or defaults.max_tokens, defaults.max_tokens)
        stop = list(dict.fromkeys(filter(None, [*request.stop, *defaults.stop])))
        try:
            return self._state.request_for(transcript, seed, max_tokens, stop)
        except Exception as error:  # A chat template may raise anything.
            problem = f"the model's chat template cannot write this request: {error!s:.500}"
            raise GatewayError(Problem.INVALID_REQUEST, problem, "messages") from error

    def _check(self, request: ChatRequest, messages: Sequence[ChatMessage]) -> None:
        if self._is_closed:
            raise _rollout_has_ended()
        if self._terms.only_model not in (None, request.model):
            problem = f"the request is for the model {request.model!r:.100}, and this key serves only {self.model!r}"
            raise GatewayError(Problem.UNKNOWN_MODEL, problem, "model")
        if not messages:
            raise GatewayError(Problem.INVALID_REQUEST, "the request has no messages", "messages")
        if messages[-1].calls:
            raise GatewayError(Problem.INVALID_REQUEST, "the last message's tool calls have no results", "messages")

    async def _answer(
        self, request: ChatRequest, digest: bytes, transcript: Transcript, asked: GenerationRequest
    ) -> ChatResult | GatewayError:
        try:
            turn = await self._state.take_turn(transcript, asked, is_trained=self._terms.is_trained)
            if turn is None:  # The server's context is smaller than the model's.
                return ContextFull(len(asked.prompt), len(asked.prompt))
            result = self._result(request, asked, turn)
        except Exception as error:
            self.backend_errors[digest] = error
            return GatewayError(Problem.SERVER_ERROR, f"generation failed: {error}")
        self.backend_errors.pop(digest, None)
        self.replies.append(result.message)
        self._history.add(request.tools, canonical(request.messages), result, turn.transcript)
        self._conversations[result.id] = (*request.messages, result.message)
        return result

    def _result(self, request: ChatRequest, asked: GenerationRequest, turn: PolicyTurn) -> ChatResult:
        transcript, reply = turn
        may_call = request.tools and request.max_calls != 0 and reply.stop_reason != "length"
        rest, calls = self._format.reader.separate_calls(
            reply.text, request.tools, limit=_MAX_CALLS if may_call else 0, starts_in_thought=reply.starts_in_thought
        )
        reasoning, text, _ = split_thoughts(rest, reply.starts_in_thought)
        named = tuple(replace(call, id=f"call_{secrets.token_hex(12)}") for call in calls[: request.max_calls])
        sampled = len(transcript.last_exchange.completion.ids) if transcript.last_exchange else 0
        return ChatResult(
            id=secrets.token_hex(12),
            message=ChatMessage("assistant", text.strip() if calls else text, reasoning, named),
            stop_reason=reply.stop_reason,
            stop_string=next((stop for stop in asked.stop if transcript.text_after_stop.startswith(stop)), None),
            prompt_tokens=len(asked.prompt),
            completion_tokens=sampled,
            reasoning_tokens=min(sampled, len(self._format.ids_of(reasoning))),
        )

    def _first_copy(self, message: ChatMessage) -> ChatMessage:
        """Return the first copy of a message. Each request brings new copies of the whole history."""
        key = message.role, message.text, message.call_id or "".join(call.id for call in message.calls[:1])
        first = self._known_messages.setdefault(key, message)
        return first if first == message else message


def _rollout_has_ended() -> GatewayError:
    return GatewayError(Problem.WRONG_KEY, "the API key has expired, because its rollout has ended")
