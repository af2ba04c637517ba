"""A conversation as messages and as the ids that the model saw. Sampled ids are never decoded and encoded again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agent_workers.generation import Completion
from infra.messages.sample import Chat, is_prefilled, text_of, with_response

if TYPE_CHECKING:
    from agent_workers.chat_format import ChatFormat


@dataclass(frozen=True, slots=True)
class Transcript:
    """Each change gives a new one, so a fork needs no copy."""

    format: "ChatFormat"
    messages: Chat
    plain: bool = False
    """Whether the messages are still just a prompt that was given as text."""
    is_extended: bool = False
    """Whether the loop has added a message of another's, whose special tokens must stay text."""
    tools: Sequence[dict[str, Any]] = ()
    ids: tuple[int, ...] = ()
    """Up to the last sampled one."""
    mask: tuple[bool, ...] = ()
    log_probs: tuple[float, ...] = ()
    replied: Chat = field(default_factory=list)
    """The messages as they were after the last reply."""
    ended: bool = False
    """Whether that reply has an end token. Otherwise the assistant's message is still open."""
    hidden: str = ""
    """The stop string, and whatever else its last token has: in the ids, and not yet in the message."""
    inserted: str = ""
    """What has been added to the open message since."""

    def with_message(self, role: str, content: str) -> "Transcript":
        if role != "assistant" or not is_prefilled(self.messages):
            return replace(
                self,
                messages=[*self.messages, {"role": role, "content": content}],
                plain=False,
                is_extended=self.is_extended or role != "assistant",
            )
        if len(self.messages) > len(self.replied):
            return replace(self, messages=with_response(self.messages, content))
        if self.ended:
            return replace(self, messages=[*self.messages, {"role": role, "content": content}])
        messages = with_response(self.messages, self.hidden + content)
        return replace(self, messages=messages, hidden="", inserted=self.inserted + content)

    def next_prompt(self) -> tuple[int, ...]:
        """What the model is given for its next reply."""
        if not self.ids:
            return tuple(self.format.opening(self.messages, self.tools, self.plain, self.is_extended))
        ids, added = [*self.ids, *self.format.ids_of(self.inserted)], self.messages[len(self.replied) :]
        if added or self.ended:
            start = text_of(added.pop()) if is_prefilled(added) else ""
            ids += self.format.bridge(self.replied, added, self.ended) + self.format.ids_of(start)
        return tuple(ids)

    def with_reply(self, prompt: tuple[int, ...], reply: Completion, stop: Sequence[str]) -> tuple["Transcript", str]:
        """Also returns the reply's text, which ends before a stop string."""
        ended = reply.stop_reason == "end"
        whole = self.format.text_of(reply.ids[:-1] if ended else reply.ids)
        cut = min((whole.index(string) for string in stop if string in whole), default=len(whole))
        messages = self.with_message("assistant", whole[:cut]).messages
        changed = replace(
            self,
            messages=messages,
            ids=(*prompt, *reply.ids),
            mask=self.mask + (False,) * (len(prompt) - len(self.ids)) + (True,) * len(reply.ids),
            log_probs=(*self.log_probs, *reply.log_probs),
            replied=messages,
            ended=ended,
            hidden=whole[cut:],
            inserted="",
        )
        return changed, whole[:cut]
