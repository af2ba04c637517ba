"""A conversation's record, as messages and as token ids. Sampled ids are never decoded and encoded again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from agent_workers.generation import Completion
from agent_workers.recording.token_tree import Exchange
from agent_workers.replies.calls import ToolCall
from infra.messages.sample import Chat, is_prefilled, text_of, with_response
from infra.messages.thoughts import split_thoughts

if TYPE_CHECKING:
    from agent_workers.formatting.chat_format import ChatFormat


@dataclass(frozen=True, slots=True)
class Reply:
    """One reply of the model."""

    text: str
    """All that the model wrote, up to a stop string. Its thoughts appear as `<think>…</think>`."""
    stop_reason: str
    """"end" (an end token), "stop" (a stop string) or "length" (cut off, or empty because the context is full)."""
    starts_in_thought: bool = field(default=False, compare=False)
    """Whether the prompt has opened a thought, so that `text` has at most the closing tag."""

    @property
    def reasoning(self) -> str:
        """The thoughts in the text."""
        return split_thoughts(self.text, self.starts_in_thought).reasoning

    @property
    def final(self) -> str:
        """The text without its thoughts. It is empty if the reply was cut off while the model was thinking."""
        return split_thoughts(self.text, self.starts_in_thought).final


@dataclass(frozen=True, slots=True)
class Transcript:
    """An immutable record of a conversation so far. Each change gives a new transcript, so a fork needs no copy.

    A reply without an end token leaves the assistant's message *open*: the next reply continues the same message.
    """

    format: "ChatFormat"
    messages: Chat
    is_plain_text: bool = False
    """Whether the messages are still just a prompt that was given as text."""
    has_added_messages: bool = False
    """Whether the loop has added a message that is not the assistant's. Special tokens in it must stay text."""
    tools: Sequence[dict[str, Any]] = ()
    last_exchange: Exchange | None = None
    """The last reply's exchange, which leads to all the token ids that the model has seen or sampled."""
    messages_at_last_reply: Chat = field(default_factory=list)
    """The messages that those ids stand for. Later messages have not been encoded yet."""
    reply_has_end_token: bool = False
    text_after_stop: str = ""
    """The last reply's stop string, with the rest of its last token. It is in the ids, and not yet in the message."""
    inserted_text: str = ""
    """The text that the loop has added to the open message since the last reply."""
    template_opened_thought: bool = False
    """Whether the chat template has opened a thought before the text of the last reply's message."""

    def with_message(self, role: str, content: str) -> "Transcript":
        """Return the transcript with a message added. An assistant's text continues an open message or a prefill."""
        if role != "assistant" or not is_prefilled(self.messages):
            return replace(
                self,
                messages=[*self.messages, {"role": role, "content": content}],
                is_plain_text=False,
                has_added_messages=self.has_added_messages or role != "assistant",
            )
        if len(self.messages) > len(self.messages_at_last_reply):
            return replace(self, messages=with_response(self.messages, content))
        if self.reply_has_end_token:
            return replace(self, messages=[*self.messages, {"role": role, "content": content}])
        messages = with_response(self.messages, self.text_after_stop + content)
        return replace(self, messages=messages, text_after_stop="", inserted_text=self.inserted_text + content)

    def with_messages(self, added: Chat) -> "Transcript":
        """Return the transcript with whole messages added, of which the first is not the assistant's."""
        return replace(self, messages=[*self.messages, *added]) if added else self

    def next_prompt(self) -> tuple[int, ...]:
        """Return the token ids that the model is given for its next reply."""
        if not self.last_exchange:
            return self.format.first_prompt(self.messages, self.tools, self.is_plain_text, self.has_added_messages)
        ids = self.format.ids_of(self.inserted_text)
        added = self.messages[len(self.messages_at_last_reply) :]
        if not self._is_reply_open:
            prefill = text_of(added.pop()) if is_prefilled(added) else ""
            system = [message for message in self.messages_at_last_reply[:1] if message["role"] == "system"]
            results = list(takewhile(lambda message: message["role"] == "tool", added))
            # A result that came through the gateway has its tool's name. Other results follow the reply's calls.
            called = [result["name"] for result in results if "name" in result]
            called = called or [call.name for call in self.calls(limit=len(results))]
            end_id = self.last_exchange.completion.ids[-1] if self.reply_has_end_token else None
            ids += self.format.between_replies(system, added, called, end_id)
            ids += self.format.prefill_ids(prefill)
        return self.last_exchange.ids() + tuple(ids)

    def calls(self, limit: int) -> list[ToolCall]:
        """Return the last reply's first tool calls. Its whole message is read, since a prefill may start a call."""
        text = text_of(self.messages_at_last_reply[-1]) if self.messages_at_last_reply else ""
        reader = self.format.reader
        return reader.calls_in(text, self.tools, limit=limit, starts_in_thought=self.template_opened_thought)

    def with_reply(
        self, prompt: tuple[int, ...], completion: Completion, stop: Sequence[str]
    ) -> tuple["Transcript", Reply]:
        """Return the transcript with the sampled ids appended, and the reply that they spell."""
        reader = self.format.reader
        has_end_token = completion.stop_reason == "end"
        # The reply may continue an open message or a prefill, and so may start inside a thought.
        earlier_text = text_of(self.with_message("assistant", "").messages[-1])
        opened = self.template_opened_thought if self._is_reply_open else reader.opens_a_thought(prompt, earlier_text)
        starts_in_thought = reader.ends_in_thought(earlier_text, opened)
        text_ids = completion.ids[:-1] if has_end_token else completion.ids
        text, text_after_stop = reader.text_of(text_ids, starts_in_thought, stop)
        messages = self.with_message("assistant", text).messages
        changed = replace(
            self,
            messages=messages,
            last_exchange=Exchange.after(self.last_exchange, prompt, completion),
            messages_at_last_reply=messages,
            reply_has_end_token=has_end_token,
            text_after_stop=text_after_stop,
            inserted_text="",
            template_opened_thought=opened,
        )
        return changed, Reply(text, completion.stop_reason, starts_in_thought)

    @property
    def _is_reply_open(self) -> bool:
        """Whether the model's next tokens continue the message of its last reply."""
        has_no_new_message = len(self.messages) == len(self.messages_at_last_reply)
        return self.last_exchange is not None and not self.reply_has_end_token and has_no_new_message
