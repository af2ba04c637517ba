"""A game of several turns for the benchmark `credit`, and an untrained model that can learn it."""

import random
from pathlib import Path

LETTERS, DIGITS = "abcd", "1234"
TURNS = 16


class LetterGame:
    """A game in which each turn shows a random letter, and the letter's own digit earns a point."""

    def reset(self, seed: int) -> str:
        self._letters = random.Random(seed).choices(LETTERS, k=TURNS)
        return self._letters[-1]

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, str]]:
        is_right = text == DIGITS[LETTERS.index(self._letters.pop())]
        return "".join(self._letters[-1:]), is_right / TURNS, not self._letters, False, {}


def save_untrained_player(folder: Path, seed: int) -> None:
    """Saves a random Llama of two layers, whose tokens are the game's characters."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models

    words = ["<end>", "?", *LETTERS, *DIGITS]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, bos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
