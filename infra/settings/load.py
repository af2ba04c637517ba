"""Reading a config. Arguments beat the environment, which beats the file."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_settings import EnvSettingsSource, InitSettingsSource, PydanticBaseSettingsSource, SettingsError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, TOO_DEEP, TOO_LARGE
from infra.settings.config import Config
from infra.settings.schema import ENV_PREFIX, Settings

# An argument's value is text as it stands, unless it is a list, a mapping, quoted, a number, a boolean or null.
_YAML_VALUE = re.compile(
    r"""[\[{"'].*|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false|null|""", re.DOTALL | re.IGNORECASE
)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """`overrides` are `key.path=value`. Raises InputError, which names the key and where it was given."""
    text = _read(path)
    from_file = _parse(text, str(path)) or {}
    if not isinstance(from_file, dict):
        raise InputError(f"{path}: expected lines of `key: value`, such as `run: my-run`")
    from_file = _anchored({str(k): v for k, v in from_file.items() if v is not None}, path.absolute().parent)
    _check_environment()

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[PydanticBaseSettingsSource, ...]:
            arguments = InitSettingsSource(cls, _nested(overrides))
            return arguments, EnvSettingsSource(cls, case_sensitive=False), InitSettingsSource(cls, from_file)

    try:
        return Config(Layered(), path)
    except SettingsError as error:
        raise InputError(f"a {ENV_PREFIX} variable is not valid JSON: {error}") from error
    except ValidationError as error:
        key, problem = _first_problem(error)
        raise InputError(f"{_origin(key, overrides, path, text)}: {problem}") from None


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


def _parse(text: str, place: str) -> Any:
    """Errors quote no values, since one may be a password."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        problem = str(error.problem).partition(" with value ")[0].replace("found duplicate key", "repeated key")
        hint = ". Indent with spaces" if "'\\t'" in problem else ""
        raise InputError(f"{place}, line {error.problem_mark.line + 1}: {problem}{hint}") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{place} is not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{place} {TOO_DEEP}") from None


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the file's paths relative to the file. Those in arguments and variables are relative to the shell."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict) and "file" in value:
            return {**value, "file": anchor(value["file"])}
        return str(folder / os.path.expanduser(value)) if isinstance(value, str) and value else value

    def anchor_code(holder: Any, key: str) -> None:
        if isinstance(holder, dict) and ".py:" in str(holder.get(key)):
            holder[key] = anchor(holder[key])

    def anchor_model(holder: Any, key: str) -> None:
        name = holder.get(key) if isinstance(holder, dict) else None
        if isinstance(name, str) and (name.startswith((".", "~")) or os.path.isdir(anchor(name))):
            holder[key] = anchor(name)

    def section(name: str) -> dict[Any, Any]:
        return values[name] if isinstance(values.get(name), dict) else {}

    for holder, key in ((values, "output"), (section("data"), "train"), (section("data"), "eval")):
        if key in holder:
            holder[key] = anchor(holder[key])
    anchor_model(section("model"), "name")
    pools = section("scoring").get("pools")
    for pool in (section("scoring"), *(pools.values() if isinstance(pools, dict) else ())):
        anchor_code(pool, "manager")
    for name, reward in section("rewards").items():
        reward = section("rewards")[name] = {"use": reward} if isinstance(reward, str) else reward
        anchor_code(reward, "use")
        if isinstance(reward, dict):
            anchor_model(reward.get("server"), "model")
            anchor_model(reward.get("server"), "tokenizer")
            anchor_model(reward.get("kwargs") if reward.get("use") == "model" else None, "name")
    return values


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
        *sections, last = key.split(".")
        holder = nested
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[last] = _parse(text, f"argument {key}") if _YAML_VALUE.fullmatch(text) else text
    return nested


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
