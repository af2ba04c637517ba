"""The section `data`, with its sources and their columns."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from infra.settings.schema.values import AbsolutePath, Integer, Number, Section, Text, as_list


class Columns(Section):
    """The section `data.columns`: the names of the columns that hold the prompt, ground truth and data source.

    A dot reaches into a nested column. A column that is named here must be in every row.
    """

    prompt: Text = "prompt"
    ground_truth: Text | None = None
    data_source: Text | None = None


class SourceColumns(Section):
    """A source's own `columns`. A key that is left out follows `data.columns`, and null restores the key's default."""

    prompt: Text | None = None
    ground_truth: Text | None = None
    data_source: Text | None = None

    def over(self, shared: Columns) -> Columns:
        """Return the columns to read from the source, given those of `data.columns`."""
        names = shared.model_dump() | self.model_dump(exclude_unset=True)
        return Columns(**{key: name for key, name in names.items() if name is not None})


class Source(Section):
    """A source of rows: a file, or a data set on the Hugging Face hub. In a config, a plain string is a file."""

    file: AbsolutePath | None = None
    hub: Text | None = None
    name: Text | None = None
    split: Text = "train"
    weight: Number | None = Field(default=None, ge=0)
    data_source: Text | None = None
    columns: SourceColumns = SourceColumns()

    @field_validator("data_source")
    @classmethod
    def _check_data_source(cls, name: str | None) -> str | None:
        if name and (not name.isprintable() or any(not part or part != part.strip() for part in name.split("/"))):
            raise ValueError(f"{name!r} cannot be part of a metric's key. Use a name such as maths or openai/gsm8k")
        return name

    @model_validator(mode="after")
    def _check_one_name(self) -> "Source":
        if self.data_source and self.columns.data_source:
            raise ValueError("`data_source` names all the rows, so `columns.data_source` would not be read. Give one")
        return self

    @property
    def location(self) -> str:
        """The file's path, or the data set with its subset and split, for messages."""
        return str(self.file or f"{self.hub} ({', '.join(filter(None, (self.name, self.split)))})")

    @property
    def short_location(self) -> str:
        """The location without a file's folder, for a progress bar."""
        return self.file.name if self.file else self.location


def _as_source(value: Any) -> Any:
    if isinstance(value, dict) and ("file" in value) == ("hub" in value):
        raise ValueError("expected a file's path, or {hub: OWNER/NAME, name: SUBSET, split: SPLIT}")
    return {"file": value} if isinstance(value, str | Path) else value


Sources = Annotated[list[Annotated[Source, BeforeValidator(_as_source)]], BeforeValidator(as_list)]


class DataSettings(Section):
    """The section `data`: the rows to train and evaluate on."""

    train: Sources = Field(min_length=1)
    eval: Sources = []
    columns: Columns = Columns()
    shuffle: bool = True
    max_prompt_tokens: Integer | None = Field(default=None, ge=1)
    overlong: Literal["skip", "error"] = "skip"

    @field_validator("train")
    @classmethod
    def _check_weights(cls, sources: list[Source]) -> list[Source]:
        weighted = [source for source in sources if source.weight]
        plain = [source for source in sources if source.weight is None]
        if weighted and plain:
            raise ValueError(
                f"{weighted[0].location} has a `weight`, and {plain[0].location} has none. "
                "Give every source a weight, or none"
            )
        if not weighted and not plain:
            raise ValueError("every source has the weight 0, so there is nothing to train on")
        return sources

    @field_validator("eval")
    @classmethod
    def _refuse_weights(cls, sources: list[Source]) -> list[Source]:
        if weighted := [source for source in sources if source.weight is not None]:
            raise ValueError(f"{weighted[0].location} has a `weight`, but every row is evaluated once. Remove it")
        return sources

    @property
    def trained_on(self) -> list[Source]:
        """The sources of `train`, apart from those that a weight of 0 switches off."""
        return [source for source in self.train if source.weight != 0]

    @property
    def shares(self) -> list[Fraction]:
        """The share of the prompts that each of `trained_on` gives, or an empty list if the sources have no weights."""
        weights = [Fraction(str(source.weight)) for source in self.train if source.weight]
        return [weight / sum(weights) for weight in weights]

    @property
    def source_truth_columns(self) -> dict[str, list[str]]:
        """The ground truth's columns that sources name for themselves, by the sources' `data_source`, or under ""."""
        columns: dict[str, list[str]] = {}
        for source in (*self.train, *self.eval):
            names = columns.setdefault(source.data_source or "", [])
            if (name := source.columns.ground_truth) and name not in names:
                names.append(name)
        return columns if any(columns.values()) else {}
