"""A sample's sampled tokens as text, each with its log-probability and its value."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from infra.output import batch_stem
from rewardstream.dashboard.index.snapshot import IndexSnapshot, NotFound
from trainer.reporting.token_archive import read_tokens

_MOST_TOKENS_IN_A_CHARACTER = 4


def show_tokens(index: IndexSnapshot, batch_name: str, sample_id: str) -> dict[str, Any]:
    batch, output = index.batch(batch_name), index.output
    path = output.tokens / f"{batch_stem(batch.kind, batch.step)}.zip"
    if batch.kind == "offline" or not (tokens := read_tokens(path, sample_id)):
        raise NotFound("the run has not stored this sample's tokens")
    ids = tokens.ids.tolist()
    if output.tokenizer.exists():
        texts = _texts_of(ids, _load(output.tokenizer, output.tokenizer.stat().st_mtime_ns))
    else:
        texts = [f"<{token}>" for token in ids]
    return {"ids": ids, "texts": texts, "log_probs": tokens.log_probs.tolist(), "values": tokens.values.tolist()}


@lru_cache(maxsize=1)
def _load(path: Path, modified_ns: int) -> Tokenizer:
    return Tokenizer.from_str(path.read_text(encoding="utf-8"))


def _texts_of(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """Return the text that each token adds. Of several tokens that form one character, the last has the character.

    A token is decoded behind its neighbour, because some tokenizers drop the space at the start of a text.
    """
    texts, start, done = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[start:end], skip_special_tokens=False)
        if text.endswith("\ufffd") and end - done < _MOST_TOKENS_IN_A_CHARACTER and end < len(ids):
            texts.append("")
        else:
            texts.append(text[len(tokenizer.decode(ids[start:done], skip_special_tokens=False)) :])
            start, done = done, end
    return texts
