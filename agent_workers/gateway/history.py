"""Finding the earlier reply that a request continues, so that its sampled ids are kept and not encoded again.

A client sends its whole history with each request, as text. The history is looked up message by message in a prefix
tree. A reply is recognized by its final text and the values in its tool calls, so a client may drop its thoughts, write
the arguments' JSON in another way, or give the calls new ids.
"""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_workers.gateway.messages import canonical, without_thought_tags
from agent_workers.gateway.types import ChatMessage, ChatResult
from agent_workers.recording.transcript import Transcript
from agent_workers.replies.calls import ToolSchemas
from infra.messages.sample import text_of
from infra.messages.thoughts import END_THINK, split_thoughts


class Continuation(NamedTuple):
    """The longest start of a request that ends in an earlier reply."""

    transcript: Transcript
    length: int
    """The number of the request's messages that the transcript stands for."""


@dataclass(slots=True)
class _KnownReply:
    """A reply that the gateway has given."""

    message: ChatMessage
    """The reply as a client would send it back, after any start that the request had given it."""
    transcript: Transcript
    stop_string: str | None
    repeats_prefill: bool
    """Whether the message has only the start that the request had given it."""
    is_continued: bool = False


@dataclass(slots=True)
class _HistoryNode:
    """A list of messages that a client has sent or received."""

    children: dict[Hashable, "_HistoryNode"] = field(default_factory=dict)
    replies: list[_KnownReply] = field(default_factory=list)
    """The replies that look like the list's last message. Equal requests may have drawn several."""
    stopped_replies: list[_KnownReply] = field(default_factory=list)
    """The replies to this list that ended in a stop string. A client may send back the stop string, and more."""


class History:
    """The conversations that one API key has held. All messages that it takes must be `canonical`."""

    def __init__(self) -> None:
        self._roots: dict[str, _HistoryNode] = {}

    def find(self, tools: ToolSchemas, messages: Sequence[ChatMessage]) -> Continuation | None:
        """Return the last earlier reply in the messages that has its own history before it, if there is one."""
        node, candidates, length = self._roots.get(_tools_key(tools)), [], 0
        for place, message in enumerate(messages, 1):
            if node is None:
                break
            parent, node = node, node.children.get(_key(message))
            if message.role == "assistant":
                found = node.replies if node and node.replies else _extended_by(message, parent.stopped_replies)
                if found := [reply for reply in found if _fits(reply, message, is_last=place == len(messages))]:
                    candidates, length = found, place
        if not candidates:
            return None
        sent = without_thought_tags(messages[length - 1])
        reply = max(reversed(candidates), key=lambda reply: _likeness(reply, sent))
        reply.is_continued = True
        if (appended := _text_after_stop(reply, sent)) and appended.strip():
            return Continuation(reply.transcript.with_message("assistant", appended), length)
        return Continuation(reply.transcript, length)

    def add(self, tools: ToolSchemas, messages: Sequence[ChatMessage], result: ChatResult, after: Transcript) -> None:
        """Record the reply to a request. `after` is the transcript that ends in the reply."""
        *earlier, whole = canonical([*messages, result.message])
        node = self._roots.setdefault(_tools_key(tools), _HistoryNode())
        for message in earlier:
            node = _child(node, message)
        repeats_prefill = _key(whole) == _key(messages[-1])
        reply = _KnownReply(without_thought_tags(whole), after, result.stop_string, repeats_prefill)
        _child(node, whole).replies.append(reply)
        if reply.stop_string and not whole.calls:
            node.stopped_replies.append(reply)


def _child(node: _HistoryNode, message: ChatMessage) -> _HistoryNode:
    key = _key(message)
    return node.children.get(key) or node.children.setdefault(key, _HistoryNode())


def _tools_key(tools: ToolSchemas) -> str:
    """The tools are described at the start of the prompt, so a request with other tools starts a branch."""
    return json.dumps(tools, sort_keys=True)


def _key(message: ChatMessage) -> Hashable:
    if message.role != "assistant":
        return message.role, message.text
    calls = tuple((call.name, _hashable(call.arguments)) for call in message.calls)
    return message.role, without_thought_tags(message).text.strip(), calls


def _hashable(value: Any) -> Hashable:
    """Return a key for a JSON value. The order of an object's keys does not matter, and 1.0 is 1, but true is not."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list):
        return list, *map(_hashable, value)
    return isinstance(value, bool), value


def _fits(reply: _KnownReply, message: ChatMessage, *, is_last: bool) -> bool:
    """Whether a message that looks like a reply has either the reply's thoughts or none.

    A request's last message is continued, so it must also leave its thought open or closed as the reply did.
    """
    thoughts = without_thought_tags(message).reasoning
    if thoughts and thoughts != reply.message.reasoning and thoughts.split() != reply.message.reasoning.split():
        return False
    if not is_last:
        return True
    transcript = reply.transcript
    is_thinking = split_thoughts(text_of(transcript.messages[-1]), transcript.template_opened_thought).ends_in_thought
    closes_the_thought = is_thinking and END_THINK in message.text
    return not reply.repeats_prefill and not closes_the_thought


def _extended_by(message: ChatMessage, replies: Sequence[_KnownReply]) -> list[_KnownReply]:
    return [] if message.calls else [reply for reply in replies if _text_after_stop(reply, message) is not None]


def _text_after_stop(reply: _KnownReply, sent: ChatMessage) -> str | None:
    """Return what a message has after the reply and its stop string, or None if it does not start with those two."""
    if not reply.stop_string:
        return None
    text, own = without_thought_tags(sent).text.lstrip(), reply.message.text.strip()
    between, stop, rest = text.removeprefix(own).partition(reply.stop_string.strip() or reply.stop_string)
    return rest if text.startswith(own) and stop and not between.strip() else None


def _likeness(reply: _KnownReply, sent: ChatMessage) -> tuple[int, bool, bool]:
    """Rank replies that all fit a message. If nothing tells them apart, each request continues another of them."""
    has_same_ids = [call.id for call in reply.message.calls] == [call.id for call in sent.calls]
    return len(reply.message.text.strip()), has_same_ids, not reply.is_continued
