"""The chat templates of real model families, as TRL ships them, on SmolLM2's tokenizer with each family's tokens."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from transformers import AddedToken

from agent_workers.conversation import Conversation
from agent_workers.formatting.chat_format import ChatFormat
from agent_workers.generation import Completion, GenerationRequest
from agent_workers.recording.rollout_state import RolloutState
from agent_workers.recording.transcript import Transcript
from agent_workers.trajectories import to_trajectory
from infra.messages.tokens import Tokens
from infra.messages.types import Row
from infra.models.chat import PromptEncoder
from infra.settings.schema import RolloutSettings
from tests.support.agents import SAMPLE_META

# The end tokens of each family, by the start of its templates' names. The first is the tokenizer's `eos_token`.
_ENDS = {
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "mistral": ["</s>"],
    "": ["<|im_end|>"],
}
_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]')
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def template_text(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def ends_of(name):
    return next(ends for start, ends in _ENDS.items() if name.startswith(start))


def use_template(tokenizer, name, template=None):
    template = tokenizer.chat_template = template or template_text(name)
    special = {*ends_of(name), *_SPECIAL.findall(template), *(["<|constrain|>"] if name == "gptoss" else [])}
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in sorted(special)], True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(_ORDINARY.findall(template)))])
    tokenizer.eos_token = ends_of(name)[0]


@cache
def chat_format(model, name, template=None, **kwargs):
    encoder = PromptEncoder(model, RolloutSettings(chat_template_kwargs=kwargs))
    use_template(encoder.tokenizer, name, template)
    encoder.end_ids = frozenset(encoder.tokenizer.convert_tokens_to_ids(ends_of(name)))
    return ChatFormat(encoder)


class Recorded:
    """A conversation whose model gives the replies that a test has queued. `calls` has each prompt and reply."""

    def __init__(self, form, context=None, messages=({"role": "user", "content": "hi"},)):
        self.tokenizer, self.end_ids = form.encoder.tokenizer, form.encoder.end_ids
        self.end = self.tokenizer.eos_token_id
        self.calls, self.replies = [], []
        state = RolloutState(Row(prompt="hi"), self._generate, GenerationRequest((), None, 500), context)
        self.chat = Conversation(state, Transcript(form, list(messages)), "seed")

    async def _generate(self, request):
        ids, reason = self.replies.pop(0)
        log_probs = [-(len(self.calls) + place / 1024) for place in range(len(ids))]
        self.calls.append((list(request.prompt), ids, log_probs))
        return Completion(ids, log_probs, reason, policy_version=3 + len(self.calls))

    def will_say(self, *texts):
        """A text that has no end token gets the tokenizer's."""
        for ids in map(self.encode, texts):
            self.replies.append((ids if ids and ids[-1] in self.end_ids else [*ids, self.end], "end"))

    def will_be_cut_off(self, text, reason="length"):
        self.replies.append((self.encode(text), reason))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, number):
        return self.tokenizer.decode(self.calls[number][0])

    def trajectory(self):
        return to_trajectory(SAMPLE_META, self.chat, None)

    def tokens(self):
        return Tokens.unpack(self.trajectory().tokens)
