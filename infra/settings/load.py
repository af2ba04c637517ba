"""Reading a config. Arguments beat the environment, which beats the file."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_settings import EnvSettingsSource, InitSettingsSource, PydanticBaseSettingsSource, SettingsError
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, TOO_LARGE
from infra.settings.agents import from_list
from infra.settings.config import Config
from infra.settings.paths import Anchor
from infra.settings.schema import ENV_PREFIX, Settings
from infra.settings.yaml_text import Key, parse_yaml

# An argument's value is text as it stands, unless it is a list, a mapping, quoted, a number, a boolean or null.
_YAML_VALUE = re.compile(
    r"""[\[{"'].*|[-+]?(\d[\d_]*(\.\d*)?|\.\d+)(e[-+]?\d+)?|true|false|null|""", re.DOTALL | re.IGNORECASE
)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """`overrides` are `key.path=value`. Raises InputError, which names the key and where it was given."""
    text = _read(path)
    from_file = parse_yaml(text, str(path), _is_text) or {}
    if not isinstance(from_file, dict):
        raise InputError(f"{path}: expected lines of `key: value`, such as `run: my-run`")
    from_file, from_arguments = {str(k): v for k, v in from_file.items() if v is not None}, _nested(overrides)
    Anchor(path.absolute().parent).config(from_file)
    if agents_file := _resolve_agents(from_arguments, Path.cwd(), "argument agents"):
        from_file.pop("agents", None)
    agents_file = _resolve_agents(from_file, path.absolute().parent, str(path)) or agents_file
    if agents_file and "agents" not in from_file:  # variables may still change what such a file says
        from_file["agents"] = from_arguments.pop("agents")
    _check_environment()
    from_variables = _kwargs_in_environment()

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[PydanticBaseSettingsSource, ...]:
            arguments, kwargs, file = (InitSettingsSource(cls, v) for v in (from_arguments, from_variables, from_file))
            return arguments, kwargs, EnvSettingsSource(cls, case_sensitive=False), file

    try:
        return Config(Layered(), path)
    except SettingsError as error:
        raise InputError(f"a {ENV_PREFIX} variable is not valid JSON: {error}") from error
    except ValidationError as error:
        key, problem = _first_problem(error)
        place = agents_file if key[0] == "agents" and agents_file else _origin(key, overrides, path, text)
        raise InputError(f"{place}: {problem}") from None


def settings_of(values: Mapping[str, Any]) -> Settings:
    """Settings from a program, which the environment does not change."""

    class Given(Settings):
        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[PydanticBaseSettingsSource, ...]:
            return (InitSettingsSource(cls, dict(values)),)

    try:
        return Given()
    except ValidationError as error:
        raise InputError(_first_problem(error)[1]) from None


def _first_problem(error: ValidationError) -> tuple[list[str], str]:
    """Its key and its explanation. A misspelt key also makes the right one missing, and is the cause."""
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = [str(part) for part in first["loc"]]
    return key, _explain(key, first["type"], first["msg"])


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} {TOO_LARGE}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8") from error


def _resolve_agents(values: dict[str, Any], folder: Path, place: str) -> Path | None:
    """Make `agents` a mapping, also from verl's list. It may be the path of a file, which is returned."""
    file = None
    if isinstance(values.get("agents"), str):
        file = folder / os.path.expanduser(values["agents"])
        values["agents"], folder, place = parse_yaml(_read(file), str(file)), file.parent, str(file)
        if not values["agents"]:
            raise InputError(f"{file} has no agents")
        if isinstance(values["agents"], dict) and list(values["agents"]) == ["agents"]:
            values["agents"] = values["agents"]["agents"]
    if isinstance(values.get("agents"), list):
        values["agents"] = from_list(values["agents"], folder, place)
    if isinstance(values.get("agents"), dict):
        Anchor(folder).agents(values["agents"])
    return file


def _nested(overrides: Sequence[str]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    seen: list[str] = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"argument {override!r}: expected KEY=VALUE, such as trainer.steps=5")
        if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in seen):
            raise InputError(f"argument {key}: repeated key")
        seen.append(key)
        _put(nested, key.split("."), text, f"argument {key}")
    return nested


def _kwargs_in_environment() -> dict[str, Any]:
    """No schema gives these a type, so they are read as arguments are, and `1e-5` is a number."""
    nested: dict[str, Any] = {}
    for variable, text in os.environ.items():
        key = variable.removeprefix(ENV_PREFIX).lower().split("__")
        if variable.startswith(ENV_PREFIX) and text and any(part.endswith("kwargs") for part in key[:-1]):
            _put(nested, key, text, f"variable {variable}")
    return nested


def _put(holder: dict[str, Any], key: list[str], text: str, place: str) -> None:
    value = parse_yaml(text, place, lambda within: _is_text((*key, *within))) if _YAML_VALUE.fullmatch(text) else text
    for section in key[:-1]:
        if not isinstance(holder := holder.setdefault(section, {}), dict):
            raise InputError(f"{place}: repeated key")
    holder[key[-1]] = value


def _is_text(key: Key) -> bool:
    """Whether the schema wants text or a path there, or a list of them."""
    annotation: Any = Settings
    for part in key:
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif (model := next(_models_in(annotation), None)) and part in model.model_fields:
            annotation = model.model_fields[part].annotation
        else:
            return False
    return _holds_text(annotation)


def _holds_text(annotation: Any) -> bool:
    inner = () if get_origin(annotation) is dict else get_args(annotation)
    return annotation in (str, Path) or any(map(_holds_text, inner))


def _check_environment() -> None:
    """pydantic-settings refuses an unknown key within a section, but passes over an unknown section."""
    for variable in os.environ:
        section, nested, _ = variable.removeprefix(ENV_PREFIX).lower().partition("__")
        if variable.startswith(ENV_PREFIX) and nested and section not in Settings.model_fields:
            raise InputError(f"variable {variable}: {_explain([section], 'extra_forbidden', '')}")


def _origin(key: list[str], overrides: Sequence[str], path: Path, text: str) -> str:
    for override in overrides:
        given = override.partition("=")[0].split(".")
        if given[: len(key)] == key[: len(given)]:
            return f"argument {'.'.join(given)}"
    if (variable := ENV_PREFIX + "__".join(key).upper()) in os.environ:
        return f"variable {variable}"
    node, place = YAML(typ="safe", pure=True).compose(text), str(path)
    for part in key:
        for name, value in node.value if isinstance(node, MappingNode) else ():
            if name.value == part:
                node, place = value, f"{path}, line {name.start_mark.line + 1}"
    return place


def _explain(key: list[str], kind: str, message: str) -> str:
    dotted = ".".join(key)
    if kind == "missing":
        return f"the key {dotted} is missing"
    if kind in ("model_type", "dict_type"):
        return f"{dotted}: expected keys and values, such as {{key: value}}"
    if kind != "extra_forbidden":
        return f"{dotted}: {message.removeprefix('Value error, ').replace('Input should be', 'expected')}"
    model: type[BaseModel] = Settings
    for part in key[:-1]:
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    if close := difflib.get_close_matches(key[-1].lower(), model.model_fields, n=1):
        return f"unknown key {dotted}. Did you mean {'.'.join([*key[:-1], close[0]])}?"
    return f"unknown key {dotted}. The keys there are {', '.join(model.model_fields)}"


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
