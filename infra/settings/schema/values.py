"""The base of every section, and the types of values that several sections have."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


def _as_devices(value: Any) -> list[int | str]:
    words = [str(device).strip().lower() for device in as_list(value)]
    if not all(word == "cpu" or word.isdecimal() for word in words):
        raise ValueError("expected numbers of GPUs, such as [0, 1], or `cpu`")
    return [word if word == "cpu" else int(word) for word in words]


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[\w][\w.-]*$")]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Devices = Annotated[list[int | Literal["cpu"]], BeforeValidator(_as_devices)]
Urls = Annotated[list[Annotated[str, Field(pattern=r"^https?://[^/@]+(/|$)")]], BeforeValidator(as_list)]
CommandWords = Annotated[
    list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
]


class Section(BaseModel):
    """The base of every section of the config. A section is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
