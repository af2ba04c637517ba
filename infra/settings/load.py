"""Loads a config. Arguments override environment variables, which override the file."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_settings import EnvSettingsSource, InitSettingsSource, PydanticBaseSettingsSource, SettingsError
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, SequenceNode

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, TOO_LARGE
from infra.settings.agents import from_verl_list
from infra.settings.config import Config
from infra.settings.paths import PathResolver
from infra.settings.schema import ENV_PREFIX, Settings
from infra.settings.yaml_text import Key, parse_yaml

# An argument's value is text as it stands, unless it is a list, a mapping, quoted, a number, a boolean or null.
_YAML_VALUE = re.compile(
    r"""[\[{"'].*|[-+]?(\d[\d_]*(\.\d*)?|\.\d+)(e[-+]?\d+)?|true|false|null|""", re.DOTALL | re.IGNORECASE
)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Load the config file at `path`, with `overrides` of the form `key.path=value`.

    Raises InputError, which names the bad key and the line, argument or variable that gave it.
    """
    text = _read_text(path)
    from_file = parse_yaml(text, str(path), _expects_text) or {}
    if not isinstance(from_file, dict):
        raise InputError(f"{path}: expected lines of `key: value`, such as `run: my-run`")
    from_file = {str(key): value for key, value in from_file.items() if value is not None}
    from_arguments = _parse_overrides(overrides)
    PathResolver(path.absolute().parent).resolve_config(from_file)
    if agents_file := _resolve_agents(from_arguments, Path.cwd(), "argument agents"):
        from_file.pop("agents", None)
    agents_file = _resolve_agents(from_file, path.absolute().parent, str(path)) or agents_file
    if agents_file and "agents" not in from_file:
        # An argument has named a file of agents. Its content counts as a file's, so variables can override it.
        from_file["agents"] = from_arguments.pop("agents")
    _check_environment()
    from_variables = _kwargs_in_environment()

    class LayeredSettings(Settings):
        """Settings from the arguments, the environment and the file, in that order of priority."""

        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[PydanticBaseSettingsSource, ...]:
            arguments, kwargs, file = (InitSettingsSource(cls, v) for v in (from_arguments, from_variables, from_file))
            return arguments, kwargs, EnvSettingsSource(cls, case_sensitive=False), file

    try:
        return Config(LayeredSettings(), path)
    except ValidationError as error:
        key, problem = _first_problem(error)
        place = agents_file if key[0] == "agents" and agents_file else _place_of(key, overrides, path, text)
        raise InputError(f"{place}: {problem}") from None


def settings_of(values: Mapping[str, Any]) -> Settings:
    """Validate settings that a program gives as a mapping. Environment variables do not apply."""

    class GivenSettings(Settings):
        """Settings from `values` alone."""

        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[PydanticBaseSettingsSource, ...]:
            return (InitSettingsSource(cls, dict(values)),)

    try:
        return GivenSettings()
    except ValidationError as error:
        raise InputError(_first_problem(error)[1]) from None


def _first_problem(error: ValidationError) -> tuple[list[str], str]:
    """Return the key and the explanation of the problem to report.

    An unknown key is reported first, because a misspelt key also makes the right key missing.
    """
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = [str(part) for part in first["loc"]]
    return key, _explain(key, first["type"], first["msg"])


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} {TOO_LARGE}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8") from error


def _resolve_agents(values: dict[str, Any], folder: Path, place: str) -> Path | None:
    """Turn `values["agents"]` into a mapping, in place. It may also be verl's list, or the path of a file.

    Returns the path of the file, if there is one.
    """
    file = None
    if isinstance(values.get("agents"), str):
        file = folder / os.path.expanduser(values["agents"])
        values["agents"], folder, place = parse_yaml(_read_text(file), str(file)), file.parent, str(file)
        if not values["agents"]:
            raise InputError(f"{file} has no agents")
        if isinstance(values["agents"], dict) and list(values["agents"]) == ["agents"]:
            values["agents"] = values["agents"]["agents"]
    if isinstance(values.get("agents"), list):
        values["agents"] = from_verl_list(values["agents"], folder, place)
    if isinstance(values.get("agents"), dict):
        PathResolver(folder).resolve_agents(values["agents"])
    return file


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Turn arguments such as `trainer.steps=5` into nested dictionaries."""
    nested: dict[str, Any] = {}
    seen: list[str] = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"argument {override!r}: expected KEY=VALUE, such as trainer.steps=5")
        if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in seen):
            raise InputError(f"argument {key}: repeated key")
        seen.append(key)
        _set_key(nested, key.split("."), text, f"argument {key}")
    return nested


def _kwargs_in_environment() -> dict[str, Any]:
    """Return the variables that set keys within some `kwargs`, as nested dictionaries.

    The schema gives these keys no type, so they are parsed like arguments: `1e-5` is a number.
    """
    nested: dict[str, Any] = {}
    for variable, text in os.environ.items():
        key = variable.removeprefix(ENV_PREFIX).lower().split("__")
        if variable.startswith(ENV_PREFIX) and text and any(part.endswith("kwargs") for part in key[:-1]):
            _set_key(nested, key, text, f"variable {variable}")
    return nested


def _set_key(holder: dict[str, Any], key: list[str], text: str, place: str) -> None:
    """Parse the text of an argument or a variable, and store the value under a nested key of `holder`."""
    value = (
        parse_yaml(text, place, lambda within: _expects_text((*key, *within))) if _YAML_VALUE.fullmatch(text) else text
    )
    for section in key[:-1]:
        if not isinstance(holder := holder.setdefault(section, {}), dict):
            raise InputError(f"{place}: repeated key")
    holder[key[-1]] = value


def _expects_text(key: Key) -> bool:
    """Whether the schema expects text, a path, or a list of either under `key`."""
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
    return annotation in (str, SecretStr, Path) or any(map(_holds_text, inner))


def _check_environment() -> None:
    """Refuse a variable that names an unknown section, or that has plain text where a list or a mapping belongs.

    pydantic-settings only refuses unknown keys within a section, and does not say which variable it cannot parse.
    """
    for variable in (name for name in os.environ if name.upper().startswith(ENV_PREFIX)):
        section, nested, _ = variable.lower().removeprefix(ENV_PREFIX.lower()).partition("__")
        if variable.startswith(ENV_PREFIX) and nested and section not in Settings.model_fields:
            raise InputError(f"variable {variable}: {_explain([section], 'extra_forbidden', '')}")
        source = EnvSettingsSource(Settings, case_sensitive=False)
        source.env_vars = {name: value for name, value in source.env_vars.items() if name == variable.lower()}
        try:
            source()
        except SettingsError:
            advice = f"Write it as JSON, or give each key a variable of its own, as in {variable}__NAME"
            raise InputError(f"variable {variable}: this setting has several values. {advice}") from None


def _place_of(key: list[str], overrides: Sequence[str], path: Path, text: str) -> str:
    """Return where a key was given: in which argument, in which variable, or on which line of the file."""
    for override in overrides:
        given = override.partition("=")[0].split(".")
        if given[: len(key)] == key[: len(given)]:
            return f"argument {'.'.join(given)}"
    if (variable := ENV_PREFIX + "__".join(key).upper()) in os.environ:
        return f"variable {variable}"
    node, place = YAML(typ="safe", pure=True).compose(text), str(path)
    for part in key:
        if isinstance(node, SequenceNode) and part.isdecimal() and int(part) < len(node.value):
            node = node.value[int(part)]
            place = f"{path}, line {node.start_mark.line + 1}"
            continue
        for name, value in node.value if isinstance(node, MappingNode) else ():
            if name.value == part:
                node, place = value, f"{path}, line {name.start_mark.line + 1}"
    return place


def _explain(key: list[str], kind: str, message: str) -> str:
    """Turn one of pydantic's errors into a message for the user, with a suggestion for an unknown key."""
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
