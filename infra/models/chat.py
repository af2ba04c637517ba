"""Encoding a prompt as token ids. This needs no torch, so the producer can measure prompts with it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import transformers

from infra.messages.sample import Chat, as_chat, is_prefilled
from infra.models.pretrained import Pretrained
from infra.models.support import check_model, context_length
from infra.models.template import ChatTemplate
from infra.settings.schema import RolloutSettings


def end_ids(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    """Return the ids of all tokens that end a reply."""
    configured = generation_config.eos_token_id
    return frozenset({*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None})


class PromptEncoder:
    """The policy's tokenizer and chat template, with the config's system prompt and template arguments."""

    def __init__(self, model: str, rollout: RolloutSettings) -> None:
        """Load the model's config and tokenizer. Raises InputError if the model is not supported."""
        pretrained = Pretrained(model)
        check_model(pretrained, rollout)
        self.name = model
        self._config = pretrained.config
        self.context = context_length(self._config, rollout)
        """How many tokens a conversation may have."""
        self.tokenizer = pretrained.tokenizer()
        self._model = pretrained.base
        self._rollout = rollout

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The ids of the tokens that end a reply, found without loading the weights."""
        try:
            return end_ids(transformers.GenerationConfig.from_pretrained(self._model), self.tokenizer)
        except OSError:  # The model has no generation_config.json.
            return end_ids(transformers.GenerationConfig.from_model_config(self._config), self.tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._rollout.chat_template_kwargs)

    def chat(self, prompt: str | Chat) -> Chat:
        """Return the prompt as messages, with `rollout.system_prompt` first unless it has a system message."""
        chat = as_chat(prompt)
        if self._rollout.system_prompt and chat[0].get("role") != "system":
            return [{"role": "system", "content": self._rollout.system_prompt}, *chat]
        return chat

    def encode(self, prompts: Sequence[str | Chat], **options: Any) -> list[list[int]]:
        """Return the token ids of each prompt. Raises whatever the chat template raises.

        A chat template writes its own special tokens, so the tokenizer adds them only for a model without one.
        """
        texts = self.render(prompts, **options)
        has_no_template = not self.tokenizer.chat_template
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=has_no_template, verbose=False)["input_ids"]
        if not all(ids):
            raise ValueError("the prompt has no tokens")
        return ids

    def render(self, prompts: Sequence[str | Chat], **options: Any) -> list[str]:
        """Return the text that is tokenized for each prompt. Raises whatever the chat template raises."""
        if not self.tokenizer.chat_template:
            texts = [prompt for prompt in prompts if isinstance(prompt, str)]
            if len(texts) < len(prompts) or self._rollout.system_prompt:
                raise ValueError("the model has no chat template, so it takes plain text and no system prompt")
            return texts
        return [
            text
            for prefilled, chats in groupby(map(self.chat, prompts), is_prefilled)
            for text in self.template.render_all(
                list(chats), add_generation_prompt=not prefilled, continue_final_message=prefilled, **options
            )
        ]
