"""Applies the limit on a prompt's length to the sources of a run."""

import logging
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from infra.errors import InputError
from infra.models.chat import PromptEncoder
from infra.settings.config import Config
from producers.index import cache
from producers.index.building import OnProgress
from producers.lengths.measuring import LengthLimit, PromptMeter, measure
from producers.lengths.token_bound import plain_backend
from producers.sources import SourceRows

log = logging.getLogger(__name__)


def within_limit(
    sources: Sequence[SourceRows], encoder: PromptEncoder, config: Config, on_progress: OnProgress, processes: int
) -> list[SourceRows]:
    """Return the sources with only the rows whose prompts fit. `data.overlong` says what happens to the others."""
    limit = _limit(encoder.context, config)
    meter = PromptMeter(encoder, limit)

    def overlong_rows(each: SourceRows) -> list[int]:
        title = f"measuring the prompts of {each.source.short_location}"
        found: list[int] = []
        try:
            for done, latest in measure(meter, each.row_index, config.rollout, processes):
                found += latest
                on_progress(title, done / len(each.row_index))
        finally:
            on_progress(title, 1)
        return found

    fitting, dropped, first_dropped = [], 0, None
    for each in sources:
        key = _key_of_result(each, meter, config)
        overlong = cache.remembered(key, partial(overlong_rows, each)) if key else overlong_rows(each)
        fitting.append(SourceRows(each.source, each.row_index, overlong))
        dropped += len(overlong)
        first_dropped = first_dropped or (each.row_index.place(overlong[0]) if overlong else None)
    total, too_long = sum(map(len, sources)), f"more than {limit.tokens} tokens ({limit.reason})"
    if dropped and dropped == total:
        raise InputError(f"{first_dropped}: this prompt and all the others have {too_long}")
    for source in (each.source for each in fitting if not each):
        problem = f"{source.location}: every prompt has {too_long}"
        if source.weight:
            raise InputError(f"{problem}, so the source cannot give its share. Raise the limit, or set its weight to 0")
        log.warning("%s, so the whole source is left out", problem)
    if dropped:
        log.warning("left out %d of %d prompts with %s, the first at %s", dropped, total, too_long, first_dropped)
    return fitting


def _limit(context: int | None, config: Config) -> LengthLimit:
    is_strict = config.data.overlong == "error"
    room = float("inf") if context is None else context - config.rollout.max_new_tokens
    if room < 1:
        raise InputError(f"rollout.max_new_tokens leaves no room for a prompt in the context of {context}")
    if (chosen := config.data.max_prompt_tokens) and chosen <= room:
        return LengthLimit(chosen, "data.max_prompt_tokens", is_strict)
    return LengthLimit(room, f"the context of {context}, less rollout.max_new_tokens", is_strict)


def _key_of_result(each: SourceRows, meter: PromptMeter, config: Config) -> str | None:
    """Return a digest of all that decides which rows are too long, or None if the result is not to be stored.

    It covers the tokenizer as it was loaded, and not its name, since a folder or a repository may change.
    """
    tokenizer, rollout = meter.encoder.tokenizer, config.rollout
    if each.row_index.path is None or (backend := plain_backend(tokenizer)) is None:
        return None
    tokenizer("")  # The backend's state includes the settings of the last call.
    return cache.digest(
        each.row_index.version,
        [meter.limit.tokens, meter.limit.is_strict],
        [backend.to_str(), tokenizer.split_special_tokens, repr(tokenizer.special_tokens_map)],
        [tokenizer.chat_template, rollout.system_prompt, repr(rollout.chat_template_kwargs)],
        [version(library) for library in ("transformers", "tokenizers", "jinja2")],
    )
