"""Removing the secrets from a config's values, so that the config can be stored beside a run's results.

A secret is recognised by the name that it stands under, by its place in a URL, by the form of well-known API keys, or
by being the value of an environment variable that has a secret's name.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import SecretStr

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(?:keys?|token|(?:api|auth|access|bearer)[_-]?tokens|(?<![a-z])(?:pass|pwd|pat|sig|sas|dsn|auth)|headers?)\d*$"
    r"|secret|passw|passphrase|credential|authorization|cookie|webhook|signature|connection[_-]?string",
    re.IGNORECASE,
)
_SHORTEST_SECRET_VARIABLE = 8

_REDIS_URL = re.compile(r"\b(?:rediss?|valkeys?)(?:\+\w+)?://\S+|\bunix://\S+")
_URL_LOGIN = re.compile(r"(?<=://)\S*@")  # A password may have a slash or an @ that was not escaped.
_URL_QUERY = re.compile(r"(://[^\s?#]*[?#])[^\s\"']+")
_WELL_KNOWN_KEY = re.compile(
    r"\b(?:(?:sk|xai|glpat|xox[abp])-|(?:hf|gh[opsu]|gsk|github_pat)_|AKIA|AIza|eyJ)[\w.-]{12,}"
    r"|(?<=\b[Bb]earer )[^\s\"']+|(?<=\bBasic )[\w+/=]{12,}"
)
# As in `API_KEY=value`, `"api_key": "value"`, `X-Api-Key: value` and `--api-key value`.
_NAME_BEFORE_A_VALUE = re.compile(r"(?<![\w-])(?:(?P<option>--?\w[\w-]*) +(?!-)|(?P<key>[\w-]+)[\"']? *[=:] *)")
_VALUE = re.compile(r"""(?:(?:[Bb]earer|Basic|[Tt]oken) +)?(?:"(?:\\.|[^"\\])*"|'[^']*'|[^\s"']+)""")


def without_secrets(value: Any, *, has_free_names: bool = False) -> Any:
    """Return a config's values, or a part of them, as JSON values in which each secret is replaced by `***`.

    `has_free_names` says that the keys are the user's own, as in `kwargs`. Only such keys can name a secret.
    """
    match value:
        case SecretStr():
            return HIDDEN
        case Mapping():
            return {
                str(name): HIDDEN
                if has_free_names and _is_secret_name(str(name)) and not isinstance(item, bool | None)
                else without_secrets(item, has_free_names=has_free_names or str(name).endswith(("kwargs", "options")))
                for name, item in value.items()
            }
        case list() | tuple():
            return list(_words_without_secrets(value, has_free_names))
        case None | int():
            return value
        case float():
            return value if abs(value) < float("inf") else str(value)
    return text_without_secrets(str(value))


def text_without_secrets(text: str) -> str:
    """Return the text with each secret in it replaced by `***`."""
    for variable, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET_VARIABLE and variable != "PWD" and _is_secret_name(variable):
            text = text.replace(value, HIDDEN)
    text = _URL_LOGIN.sub(f"{HIDDEN}@", _REDIS_URL.sub(HIDDEN, text))
    text = _WELL_KNOWN_KEY.sub(HIDDEN, _URL_QUERY.sub(rf"\1{HIDDEN}", text))
    kept, position = [], 0
    for name in _NAME_BEFORE_A_VALUE.finditer(text):
        is_secret = name.start() >= position and _is_secret_name(name["option"] or name["key"])
        if is_secret and (secret := _VALUE.match(text, name.end())):
            kept += [text[position : name.end()], HIDDEN]
            position = secret.end()
    return "".join([*kept, text[position:]])


def _words_without_secrets(words: Sequence[Any], has_free_names: bool) -> Iterator[Any]:
    """Yield a list's items. If the list is a command line, the words after an option such as `--api-key` are hidden."""
    follows_a_secret_option = False
    for word in words:
        name, equals, _ = str(word).partition("=")
        is_option = isinstance(word, str) and word.startswith("-")
        if follows_a_secret_option and not is_option:
            yield HIDDEN
        elif equals and re.fullmatch(r"[\w.-]+", name) and _is_secret_name(name):
            yield f"{name}={HIDDEN}"
        else:
            yield without_secrets(word, has_free_names=has_free_names)
        if is_option:
            follows_a_secret_option = not equals and _is_secret_name(name)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))
