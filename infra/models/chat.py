"""From a prompt to token ids. This needs no torch, so the producer can measure prompts with it."""

import os
from collections.abc import Sequence
from functools import cached_property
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
        # Left unset, transformers would ask on stdin whether to run the model's own code.
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{key}: cannot load {name}: {str(error).strip().splitlines()[0]}") from error


def end_ids(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    configured = generation_config.eos_token_id
    return frozenset({*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None})


class PromptEncoder:
    def __init__(self, model: str, rollout: RolloutSettings) -> None:
        self._config = from_pretrained(transformers.AutoConfig, model)
        limits = getattr(self._config.get_text_config(), "max_position_embeddings", None), rollout.max_length
        self.context: int | None = min(filter(None, limits), default=None)
        """How many tokens a conversation may have."""
        self.tokenizer = from_pretrained(transformers.AutoTokenizer, model)
        self._model, self._rollout, self.template_kwargs = model, rollout, rollout.chat_template_kwargs

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """As a loaded model has them."""
        try:
            return end_ids(transformers.GenerationConfig.from_pretrained(self._model), self.tokenizer)
        except OSError:  # it has no generation_config.json
            return end_ids(transformers.GenerationConfig.from_model_config(self._config), self.tokenizer)

    def chat(self, prompt: str | Chat) -> Chat:
        """The conversation that the model is to continue."""
        chat = as_chat(prompt)
        if self._rollout.system_prompt and chat[0].get("role") != "system":
            return [{"role": "system", "content": self._rollout.system_prompt}, *chat]
        return chat

    def encode(self, prompts: Sequence[str | Chat], **options: Any) -> list[list[int]]:
        """Raises whatever the template raises. A template writes its own special tokens, so none are added to it."""
        texts = [self._render(prompt, options) for prompt in prompts]
        bare = not self.tokenizer.chat_template
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=bare, verbose=False)["input_ids"]
        if not all(ids):
            raise ValueError("the prompt has no tokens")
        return ids

    def _render(self, prompt: str | Chat, options: dict[str, Any]) -> str:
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
            **(self.template_kwargs | options),
        )
        return text
