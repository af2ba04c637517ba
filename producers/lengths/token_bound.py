"""An upper bound on the tokens of a text, which takes a hundredth of the time of tokenizing it.

A token of a BPE tokenizer stands for at least one byte of its text. So a text has no more tokens than bytes, unless
the tokenizer first makes the text longer. A tokenizer gets a bound only if all its steps are known not to do that.
"""

import json
import math
import unicodedata
from collections.abc import Callable
from typing import Any

_SPACE = "▁"
"""The character that tokenizers in the style of SentencePiece write for a space."""
_ONLY_SPLITTING = ("Split", "Digits", "Punctuation", "Whitespace", "WhitespaceSplit")


def token_bound(tokenizer: Any) -> Callable[[str], float]:
    """Return a function that gives the most tokens that a text can have. It gives infinity if that is not known."""
    backend = plain_backend(tokenizer)
    if backend is None or not _reads_any_text(backend):
        return lambda text: math.inf
    factor, composes = 1, False
    space_is_one_token = backend.model.token_to_id(_SPACE) is not None and not _is_byte_level(backend)
    for step in _steps(backend.normalizer) + _steps(backend.pre_tokenizer):
        is_space = space_is_one_token and _SPACE in (step.get("content"), step.get("prepend"), step.get("replacement"))
        # A step may put a space before each piece of the text. No piece is empty, so that at most doubles the bytes.
        match step:
            case {"type": "NFC"}:
                composes = True
            case {"type": "ByteLevel", "add_prefix_space": adds_space} if not backend.model.byte_fallback:
                factor *= 2 if adds_space else 1
            case {"type": "Metaspace", "prepend_scheme": scheme} if is_space:
                factor *= 1 if scheme == "never" else 2
            case {"type": "Prepend"} if is_space:
                factor *= 2
            case {"type": "Replace", "pattern": {"String": " "}} if is_space:
                pass
            case {"type": name} if name in _ONLY_SPLITTING:
                pass
            case _:
                return lambda text: math.inf
    added: int = tokenizer.num_special_tokens_to_add()

    def bound(text: str) -> float:
        if text.isascii():
            return factor * len(text) + added
        if composes and not unicodedata.is_normalized("NFC", text):
            return math.inf
        return factor * len(text.encode()) + added

    return bound


def plain_backend(tokenizer: Any) -> Any:
    """Return the tokenizer of the library `tokenizers` that does all the work, or None if there is no such thing."""
    import transformers

    usual = transformers.PreTrainedTokenizerFast
    is_plain = isinstance(tokenizer, usual) and type(tokenizer)._encode_plus is usual._encode_plus
    return tokenizer.backend_tokenizer if is_plain else None


def _reads_any_text(backend: Any) -> bool:
    """Return whether the tokenizer is BPE, and has a token for every character. Otherwise a prompt may have none."""
    model = backend.model
    if type(model).__name__ != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    has_unknown_token = bool(model.unk_token) and model.token_to_id(model.unk_token) is not None
    return _is_byte_level(backend) or bool(model.byte_fallback) or has_unknown_token


def _is_byte_level(backend: Any) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(backend.pre_tokenizer))


def _steps(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer, as they are in tokenizer.json."""
    if part is None:
        return []
    state: dict[str, Any] = json.loads(part.__getstate__())
    return list(state.get("normalizers", state.get("pretokenizers", [state])))
