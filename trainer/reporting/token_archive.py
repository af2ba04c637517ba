"""Writing and reading `tokens/`, which has each sample's sampled tokens with their values, for people to read.

A batch is one ZIP file, with a member for each sample, so that one sample can be read without the others. The folder
also has the tokenizer, so a copy of the output folder is enough to show the tokens as text.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infra.errors import InputError
from infra.messages.tokens import Tokens
from infra.messages.values import pack, unpack
from infra.output import atomically
from trainer.batches.groups import Group, ScoredTrajectory

FORMAT = 1
_LOWEST_LOG_PROB = float(np.finfo(np.float16).min)


class SampledTokens(NamedTuple):
    """The tokens that the policy sampled in one rollout, in the order of time."""

    ids: NDArray[np.int32]
    log_probs: NDArray[np.float16]
    """The sampler's log-probabilities, to three digits."""
    values: NDArray[np.float32]
    """The weighted sum of the `PerToken` rewards. It is empty if the sample has no such reward."""


def write_tokens(path: Path, groups: Sequence[Group]) -> None:
    with atomically(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for scored in (scored for group in groups for scored in group):
            if member := _member_of(scored):
                file.writestr(scored.trajectory.meta.id, member)


def read_tokens(path: Path, sample_id: str) -> SampledTokens | None:
    """Return a sample's tokens, or None if the run has not kept them."""
    try:
        with zipfile.ZipFile(path) as file:
            member = unpack(file.read(sample_id))
    except (FileNotFoundError, KeyError):
        return None
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if member["format"] != FORMAT:
        raise InputError(f"{path} has the format {member['format']}, and this release reads {FORMAT}")
    return SampledTokens(
        np.frombuffer(member["ids"], "<i4"),
        np.frombuffer(member["log_probs"], "<f2"),
        np.frombuffer(member["values"], "<f4"),
    )


def write_tokenizer(path: Path, model: str) -> None:
    """Save the model's tokenizer as one file of the library `tokenizers`, if the tokenizer is of that kind."""
    from infra.models.pretrained import Pretrained

    if backend := getattr(Pretrained(model).tokenizer(), "backend_tokenizer", None):
        with atomically(path) as draft:
            draft.write_text(backend.to_str(), encoding="utf-8")


def _member_of(scored: ScoredTrajectory) -> bytes | None:
    try:
        tokens = Tokens.unpack(scored.trajectory.tokens)
    except ValueError:  # A failed rollout has no tokens.
        return None
    return pack(
        {
            "format": FORMAT,
            "ids": tokens.ids[tokens.mask].tobytes(),
            "log_probs": np.maximum(tokens.log_probs, _LOWEST_LOG_PROB).astype("<f2").tobytes(),
            "values": scored.score.parts.per_token if scored.score.parts else b"",
        }
    )
