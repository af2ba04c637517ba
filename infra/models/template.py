"""Rendering messages with a model's chat template, so that none of their text is lost on the way."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from infra.messages.sample import Chat, text_of
from infra.messages.thoughts import split_thoughts

_TEXT_PARTS = ("text", "input_text", "output_text", "thinking")
_FIRST_WORD, _LAST_WORD = "first1word", "last1word"
_PLAIN_KEYS = {"role", "content"}
_LEAST_IN_A_LOOP = 16
_END_OF_CHAT = "\0end1of1chat\0"


class ChatTemplate:
    """A tokenizer's chat template, with the config's `chat_template_kwargs`."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._kwargs = dict(kwargs)

    @property
    def source(self) -> str:
        """The template's Jinja text. It is empty for a model without a template."""
        return str(self.tokenizer.chat_template or "")

    def render(self, messages: Chat, *, already_seen: int = 0, **options: Any) -> str:
        """Return the conversation as text. `options` are those of `apply_chat_template`.

        Raises ValueError if a message has a part that is not text, or if the template drops a message's text.
        The template may drop the first `already_seen` messages, and may itself raise any exception.
        """
        messages = [_as_text(message, number) for number, message in enumerate(messages, 1)]
        return self._checked(self._apply(messages, options), messages, already_seen, options)

    def render_all(self, conversations: Sequence[Chat], **options: Any) -> list[str]:
        """Return what `render` gives for each conversation. Many plain conversations take a third of the time."""
        is_plain = all(
            message.keys() == _PLAIN_KEYS and isinstance(message["content"], str)
            for chat in conversations
            for message in chat
        )
        if is_plain and len(conversations) >= _LEAST_IN_A_LOOP and (texts := self._in_a_loop(conversations, options)):
            return [self._checked(text, chat, 0, options) for text, chat in zip(texts, conversations, strict=True)]
        return [self.render(chat, **options) for chat in conversations]

    def _in_a_loop(self, conversations: Sequence[Chat], options: dict[str, Any]) -> list[str] | None:
        """Render the conversations in one call, with the template as the body of a loop over them.

        Most of the time of a call is spent around the template. Each round of a Jinja loop has variables of its own.
        The result is None if the template fails in the loop, or does not give its usual text there.
        """
        source = self.tokenizer.chat_template
        if not isinstance(source, str) or self._needs_parts or options.get("continue_final_message"):
            return None
        # Jinja drops the line break after a tag, and the one at the end of a template.
        looped = "{% for messages in all_chats %}\n" + source.removesuffix("\n") + "{{ end_of_chat }}{% endfor %}"
        more = {"chat_template": looped, "all_chats": conversations, "end_of_chat": _END_OF_CHAT}
        *texts, _ = self.attempt(conversations[0], **options, **more).split(_END_OF_CHAT)
        is_usual = len(texts) == len(conversations) and texts[-1] == self.attempt(conversations[-1], **options)
        return texts if is_usual else None

    def _checked(self, rendered: str, messages: Chat, already_seen: int, options: dict[str, Any]) -> str:
        """Return the rendered messages, or raise ValueError if they lack a message's text."""
        for place, message in enumerate(messages[already_seen:], already_seen):
            text = text_of(message)
            text = (split_thoughts(text).final if message["role"] == "assistant" else text).strip()
            if text not in rendered and self._drops_text(messages, place, text, options):
                raise ValueError(
                    f"the chat template drops the text of message {place + 1}, whose role is {message['role']!r}, "
                    "so the model would never see it. Move that text into another message"
                )
        return rendered

    def attempt(self, messages: Chat, **options: Any) -> str:
        """Render made-up messages, to see what the template can do. The result is empty if the template refuses."""
        try:
            return self._apply(messages, options)
        except Exception:
            return ""

    def _drops_text(self, messages: Chat, place: int, text: str, options: dict[str, Any]) -> bool:
        """Whether the template drops a message's text, and does not only change it, as by quoting.

        The test is whether marker words at both ends of the text get through.
        """
        marked = {**messages[place], "content": f"{_FIRST_WORD} {text} {_LAST_WORD}"}
        rendered = self.attempt([*messages[:place], marked, *messages[place + 1 :]], **options)
        return _FIRST_WORD not in rendered or _LAST_WORD not in rendered

    def _apply(self, messages: Chat, options: dict[str, Any]) -> str:
        return self._apply_as_given([_as_parts(m) for m in messages] if self._needs_parts else messages, options)

    def _apply_as_given(self, messages: Chat, options: dict[str, Any]) -> str:
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **(self._kwargs | options)))

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template shows content only as a list of parts, as those of some vision models do."""

        def shows(message: dict[str, Any]) -> bool:
            try:
                return _FIRST_WORD in self._apply_as_given([message], {})
            except Exception:
                return False

        message = {"role": "user", "content": _FIRST_WORD}
        return not shows(message) and shows(_as_parts(message))


def _as_text(message: dict[str, Any], number: int) -> dict[str, Any]:
    """Return the message with its list of parts joined into one string, which is all that many templates can write."""
    if not isinstance(parts := message.get("content"), list):
        return message
    for part in parts:
        kind = "text" if isinstance(part, str) else _kind_of(part)
        if kind not in _TEXT_PARTS:
            raise ValueError(f"message {number} has a part of type {kind!r:.40}, and only text can be trained on")
    return {**message, "content": text_of(message)}


def _kind_of(part: Any) -> Any:
    if not isinstance(part, dict):
        return type(part).__name__
    return part.get("type") or ("text" if part.get("text") is not None else next(iter(part), None))


def _as_parts(message: dict[str, Any]) -> dict[str, Any]:
    return {**message, "content": [{"type": "text", "text": text_of(message)}]}
