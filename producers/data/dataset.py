"""Reads the rows that a run trains or evaluates on."""

from collections.abc import Iterator
from typing import Any

from infra.errors import InputError
from infra.messages.types import Row
from infra.settings.agents import AGENT_COLUMN
from infra.settings.schema import Columns, Source
from producers.data.columns import RowParser
from producers.data.position import ReadPosition
from producers.data.tables import read_source

_REPLACED_DATA_SOURCE = "original_data_source"
"""The key of `extra` that keeps a row's own `data_source` if the row's source gives it another."""


def rows_of(
    source: Source, columns: Columns, position: ReadPosition | None = None, *, needs_ground_truth: bool
) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a source in order, each with its place. The source's own columns override `columns`."""
    own, place = source.columns.over(columns), None
    for place, values in read_source(
        source, [own.prompt], own.data_source or "data_source", position or ReadPosition()
    ):
        yield place, _parse_row(RowParser(place, values), source, own, needs_ground_truth)
    if place is None:
        raise InputError(f"{source.location} has no rows")


def _parse_row(parser: RowParser, source: Source, columns: Columns, needs_ground_truth: bool) -> Row:
    def required(key: str, column: str, value: Any) -> Any:
        if value is None or (isinstance(value, str) and not value.strip()):
            shared = "" if key in source.columns.model_fields_set else f"data.columns.{key}, or in "
            raise parser.missing(column, f"Name the right one in {shared}this source's columns.{key}")
        return value

    prompt = parser.as_text_or_chat(columns.prompt, required("prompt", columns.prompt, parser.take(columns.prompt)))
    truth = parser.take(columns.ground_truth) if columns.ground_truth else parser.take_ground_truth()
    if columns.ground_truth or needs_ground_truth:
        required("ground_truth", columns.ground_truth or "ground_truth", truth)
    name: str | None
    if name := source.data_source:
        if (replaced := parser.take("data_source")) not in (None, ""):
            parser.rest.setdefault(_REPLACED_DATA_SOURCE, replaced)
    else:
        value = parser.take(columns.data_source or "data_source")
        if columns.data_source:
            required("data_source", columns.data_source, value)
        name = None if value in (None, "") else parser.as_text("data_source", value)
    if (agent := parser.take(AGENT_COLUMN)) is not None:
        parser.rest[AGENT_COLUMN] = agent  # The column stays in `extra`, under its standard spelling.
    values = {"prompt": prompt, "ground_truth": truth, "data_source": name, "extra": parser.rest}
    parser.check_size(values)
    return Row(prompt=prompt, ground_truth=truth, data_source=name, extra=parser.rest)
