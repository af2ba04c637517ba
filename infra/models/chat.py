"""From a prompt to token ids. This needs no torch, so the producer can measure prompts with it."""

import os
from collections.abc import Sequence
from typing import Any

import transformers

from infra.errors import InputError
from infra.messages.sample import Chat, as_chat, is_prefilled
from infra.settings.schema import RolloutSettings


def from_pretrained(loader: Any, name: str, key: str = "model.name", **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise InputError(f"{key}: cannot load {name}: there is no such folder")
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot load {name}: {str(error).strip().splitlines()[0]}") from error


class PromptEncoder:
    def __init__(self, model: str, rollout: RolloutSettings) -> None:
        config = from_pretrained(transformers.AutoConfig, model).get_text_config()
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        """How many tokens the model takes, prompt and response together."""
        self.tokenizer = from_pretrained(transformers.AutoTokenizer, model)
        self._rollout = rollout

    def chat(self, prompt: str | Chat) -> Chat:
        """The conversation that the model is to continue."""
        chat = as_chat(prompt)
        if self._rollout.system_prompt and chat[0].get("role") != "system":
            return [{"role": "system", "content": self._rollout.system_prompt}, *chat]
        return chat

    def encode(self, prompts: Sequence[str | Chat]) -> list[list[int]]:
        """Raises whatever the template raises. A template writes its own special tokens, so none are added to it."""
        texts = [self._render(prompt) for prompt in prompts]
        bare = not self.tokenizer.chat_template
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=bare, verbose=False)["input_ids"]
        if not all(ids):
            raise ValueError("the prompt has no tokens")
        return ids

    def _render(self, prompt: str | Chat) -> str:
        if not self.tokenizer.chat_template:
            if not isinstance(prompt, str) or self._rollout.system_prompt:
                raise ValueError("the model has no chat template, so it takes plain text and no system prompt")
            return prompt
        chat = self.chat(prompt)
        text: str = self.tokenizer.apply_chat_template(
            chat,
            tokenize=False,
            add_generation_prompt=not is_prefilled(chat),
            continue_final_message=is_prefilled(chat),
            **self._rollout.chat_template_kwargs,
        )
        return text
