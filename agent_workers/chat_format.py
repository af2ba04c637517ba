"""A model's chat template, for a conversation whose ids are only ever appended to."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from jinja2 import TemplateError

from agent_workers.tools.calls import CLOSE, OPEN
from infra.messages.sample import Chat, is_prefilled, text_of
from infra.models.chat import PromptEncoder

Schemas = Sequence[dict[str, Any]]

_TOOLS = """You can use these tools:
<tools>
{}
</tools>
To use one, write this, and its result will follow:
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": VALUE}}}}
</tool_call>"""


class ChatFormat:
    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder, self._tokenizer = encoder, encoder.tokenizer
        added = self._tokenizer.added_tokens_decoder.items()
        self._unwritten = {i for i, token in added if token.special and token.content not in (OPEN, CLOSE)}
        self._last_opening: tuple[Chat, list[int]] = [], []

    def opening(self, messages: Chat, tools: Schemas, plain: bool, as_text: bool) -> list[int]:
        """The ids up to the first reply. `plain` says that the prompt was text, which needs no template.

        With `as_text`, special tokens within the messages stay text.
        """
        if plain and not tools and len(messages) == 1 and not self._tokenizer.chat_template:
            return self.encoder.encode([text_of(messages[-1])])[0]
        messages = self._known_roles(messages)
        options = {"tools": list(tools)} if tools and self._template_explains_tools else {}
        if tools and not options:
            messages = _with_instructions(messages, _TOOLS.format("\n".join(map(json.dumps, tools))))
        if as_text:
            start = text_of(messages.pop()) if is_prefilled(messages) else ""
            return self._render(messages, **options) + self.ids_of(start)
        if options:
            return self.encoder.encode([messages], **options)[0]
        if self._last_opening[0] != messages:  # a group's samples come one after the other
            self._last_opening = [dict(message) for message in messages], self.encoder.encode([messages])[0]
        return self._last_opening[1]

    def bridge(self, earlier: Chat, added: Chat, ended: bool) -> list[int]:
        """The ids from the reply that closes `earlier`, through the `added` messages, up to the next reply.

        The chat is rendered twice, with different replies, and the bridge is what both renderings end with. So it does
        not matter how a template rewrites earlier turns. Special tokens within the added messages stay text.
        `ended` says that the model wrote an end token, which then takes the place of the template's.
        """
        if not self._tokenizer.chat_template:
            raise ValueError("the model has no chat template, so it cannot take turns")
        outline = [m if m["role"] == "system" else {"role": m["role"], "content": "a"} for m in earlier[:-1]]
        first, second = (self._render([*outline, {"role": "assistant", "content": text}, *added]) for text in "ab")
        if first == second:
            raise ValueError("the chat template leaves earlier replies out")
        pairs = zip(reversed(first), reversed(second), strict=False)
        bridge = first[len(first) - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
        end = next((place for place, token in enumerate(bridge) if token in self.encoder.end_ids), None)
        if ended and end is not None and not self._tokenizer.decode(bridge[:end]).strip():
            return bridge[end + 1 :]
        return bridge

    def ids_of(self, text: str) -> list[int]:
        """For text within the assistant's own message."""
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def text_of(self, ids: Sequence[int]) -> str:
        """Without special tokens, apart from the tags of a tool call."""
        text: str = self._tokenizer.decode([token for token in ids if token not in self._unwritten])
        return text

    def _render(self, messages: Chat, **options: Any) -> list[int]:
        ids: list[int] = self._tokenizer.apply_chat_template(
            self._known_roles(messages),
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **(self.encoder.template_kwargs | options),
        )
        return ids

    def _known_roles(self, messages: Chat) -> Chat:
        """Where the template has no role for them, a turn's tool results become one message of the user's."""
        known: Chat = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result and not self._template_has_tool_role:
                results = (f"<tool_response>\n{text_of(message)}\n</tool_response>" for message in run)
                known.append({"role": "user", "content": "\n".join(results)})
            else:
                known += run
        return known

    @cached_property
    def _template_has_tool_role(self) -> bool:
        turns = [("user", "a"), ("assistant", "a"), ("tool", "first result"), ("tool", "second result")]
        text = self._try([{"role": role, "content": content} for role, content in turns])
        return "first result" in text and "second result" in text

    @cached_property
    def _template_explains_tools(self) -> bool:
        """In the Hermes form, which is the one that we read."""
        function = {"name": "some_tool", "description": "a", "parameters": {"type": "object", "properties": {}}}
        text = self._try([{"role": "user", "content": "a"}], tools=[{"type": "function", "function": function}])
        return all(sign in text for sign in ("some_tool", OPEN, '"arguments"'))

    def _try(self, messages: Chat, **options: Any) -> str:
        try:
            options |= self.encoder.template_kwargs
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError):
            return ""


def _with_instructions(messages: Chat, instructions: str) -> Chat:
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{text_of(messages[0])}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]
