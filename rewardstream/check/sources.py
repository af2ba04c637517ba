"""The sources of data in `check`: their shares of the prompts, the rewards that score them, and the rows to try."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from typing import TYPE_CHECKING

from infra.messages.types import Row
from infra.settings.agents import AGENT_COLUMN
from infra.settings.config import Config

if TYPE_CHECKING:
    from producers.producer import Producer
    from producers.sources import SourceRows

_MAX_NAMES = 10
_FIRST_ROWS = 2
_MAX_ROWS = 20


def describe_sources(producer: "Producer", config: Config) -> Iterator[str]:
    """Yield a line for each source, followed by an indented line for each `data_source` of its rows."""
    train = producer.train.sources
    shares = config.data.shares or [Fraction(len(each), len(producer.train)) for each in train]
    for each, share in zip(train, shares, strict=True):
        facts = [_count_rows(len(each)), f"{float(share) * 100:.3g}% of the prompts"]
        if (trainer := config.settings.trainer) and each:
            epochs = float(share) * trainer.steps * trainer.groups_per_step / len(each)
            facts.append(f"{epochs:,.2f} epochs by step {trainer.steps}")
        yield f"train: {each.source.location}: {', '.join(facts)}"
        yield from _describe_rewards(each, config)
    for source in config.data.train:
        if source.weight == 0:
            yield f"train: {source.location}: not read, since its weight is 0"
    for each in producer.held_out.sources:
        yield f"eval: {each.source.location}: {_count_rows(len(each))}"
        yield from _describe_rewards(each, config)


def rows_to_try(producer: "Producer") -> list[Row]:
    """Return the first rows, and one row of every other source, data source and agent."""
    sources = [*producer.train.sources, *producer.held_out.sources]
    chosen = list(islice(chain(producer.train, producer.held_out), _FIRST_ROWS))
    # A source with a name or columns of its own may fail in its own way, so the limit does not apply to these rows.
    own = [each for each in sources[1:] if each and (each.source.data_source or each.source.columns.model_fields_set)]
    chosen += [each[0] for each in own if each[0] not in chosen]
    seen = {(row.data_source, str(row.extra.get(AGENT_COLUMN) or "")) for row in chosen}
    for each in sources:
        for kind, first in each.first_of_each_kind().items():
            if len(chosen) < _MAX_ROWS and (kind.data_source, kind.agent) not in seen:
                seen.add((kind.data_source, kind.agent))
                chosen.append(each[first])
    return chosen


def _describe_rewards(source_rows: "SourceRows", config: Config) -> Iterator[str]:
    names = source_rows.data_sources
    for name in names[:_MAX_NAMES]:
        rewards = ", ".join(title for title, reward in config.rewards.items() if reward.applies_to(name))
        rows = "rows without a data_source, which have no curves of their own," if name is None else f"{name!r:.80}"
        yield f"  {rows} {'are' if name is None else 'is'} scored by {rewards or 'no reward'}"
    if len(names) > _MAX_NAMES:
        yield f"  and {len(names) - _MAX_NAMES} more values of data_source"


def _count_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"
