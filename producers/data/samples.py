"""Reads files of finished samples: the input of `rewardstream score`, and a run's archive."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from infra.archive_values import with_large_values
from infra.errors import InputError
from infra.messages.sample import Sample, sample_kwargs
from infra.messages.values import unpack
from producers.data.columns import RowParser
from producers.data.tables import RawRows, read_file

_SAMPLE = TypeAdapter(Sample)


class RowLabel(NamedTuple):
    """What identifies a row of a file of samples."""

    id: Any
    """The row's id, or else its index, from 0."""
    group: Any
    """In a run's archive, the id of the row's group. Two groups of a run may have the same prompt."""
    place: str


def read_samples(path: Path) -> Iterator[tuple[Any, Sample]]:
    """Yield each row's id and sample."""
    return ((label.id, sample) for label, sample in read_labelled_samples(path))


def read_labelled_samples(path: Path) -> Iterator[tuple[RowLabel, Sample]]:
    """Yield each row's label and sample."""
    for index, (place, values) in enumerate(_read_whole_rows(path, ["response", "messages"])):
        yield parse_labelled_sample(index, place, values)


def parse_labelled_sample(index: int, place: str, values: dict[str, Any]) -> tuple[RowLabel, Sample]:
    """Return the label and the sample of the row at `index`. The HTTP API's rows come here too, so it opens no file."""
    parser = RowParser(place, values)
    row_id = parser.take("id")
    if not isinstance(row_id, str | int | None):
        row_id = parser.as_text("id", row_id)
    is_archived = "archive_format" in values
    label = RowLabel(index if row_id in (None, "") else row_id, values.get("group") if is_archived else None, place)
    return label, _parse_archived(parser) if is_archived else _parse_sample(parser)


def read_archive(path: Path) -> Iterator[tuple[dict[str, Any], Sample]]:
    """Yield each sample of a run's archive, after its origin: `id`, `group`, `step`, and its old reward as `before`.

    The origin of a sample whose agent has crashed may also have its `fixed_reward`.
    """
    for place, values in _read_whole_rows(path, ["response"]):
        if not {"archive_format", "id", "group", "step", "score"} <= values.keys():
            raise InputError(f"{place} is not a row of a run's archive")
        origin = {name: values[name] for name in ("id", "group", "step", "fixed_reward") if name in values}
        yield origin | {"before": values["score"]["reward"]}, _parse_archived(RowParser(place, values))


def check_sample(place: str, sample: Sample) -> None:
    """Raise InputError if a sample that a program gave to `Client` cannot be sent."""
    if not isinstance(sample, Sample):
        raise InputError(f"{place}: expected a Sample, not {sample!r:.60}")
    values = sample_kwargs(sample)
    parser = RowParser(place, values)
    _validated(parser, unpack(parser.check_size(values)))


def _read_whole_rows(path: Path, columns: list[str]) -> RawRows:
    """Yield the rows of a file. Those that are from a run's archive get their large values back."""
    for place, values in read_file(path, columns):
        try:
            whole = with_large_values(values, path.parent) if values.get("archive_format") == 2 else values
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        yield place, whole


def _parse_archived(parser: RowParser) -> Sample:
    """Return the sample in a row of a run's archive, exactly as the run's rewards saw it."""
    if (found := parser.rest["archive_format"]) not in (1, 2):
        raise parser.error(f"the row has archive_format {found!r:.20}, and this release reads 1 and 2")
    if parser.rest.get("large"):
        raise parser.error("the row's large values are in a file of its run. Use `rewardstream score` on its archive")
    values = {name: parser.rest[name] for name in Sample.__slots__ if name in parser.rest}
    parser.check_size(values)
    return _validated(parser, values)


def _validated(parser: RowParser, values: dict[str, Any]) -> Sample:
    try:
        return _SAMPLE.validate_python(values)
    except ValidationError as error:
        raise parser.error("{loc[0]}: {msg}".format(**error.errors()[0])) from None


def _parse_sample(parser: RowParser) -> Sample:
    prompt, response, messages, source = map(parser.take, ("prompt", "response", "messages", "data_source"))
    if response is None and not messages:
        raise parser.missing("response", "A row needs `response` or `messages`")
    chat = parser.as_chat("messages", messages) if messages else []
    if response is None and not any(message["role"] == "assistant" for message in chat):
        raise parser.error("`messages` has no assistant's message to score, and there is no `response`")
    text = Sample(messages=chat).response if response is None else parser.as_text("response", response)
    if chat and response is not None and chat[-1]["role"] != "assistant":
        prompt = prompt or chat
        chat = [*chat, {"role": "assistant", "content": text}]
    evidence = parser.rest.pop("evidence") if isinstance(parser.rest.get("evidence"), dict) else {}
    stop_reason = parser.rest.pop("stop_reason") if isinstance(parser.rest.get("stop_reason"), str) else None
    sample = Sample(
        prompt=parser.as_text_or_chat("prompt", prompt) if prompt not in (None, []) else "",
        response=text,
        messages=chat,
        ground_truth=parser.take_ground_truth(),
        data_source=None if source in (None, "") else parser.as_text("data_source", source),
        token_count=parser.take_count("token_count"),
        stop_reason=stop_reason,
        starts_in_thought=parser.take_flag("starts_in_thought"),
        evidence=evidence,
        extra=parser.rest,
    )
    parser.check_size(sample_kwargs(sample))
    return sample
