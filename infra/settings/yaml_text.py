"""YAML as people write it. Errors name the line and quote no values, since one may be a password."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LARGE

Key = tuple[str, ...]

_MAX_VALUES = 100_000

# Spaces that come with text from a web page or a word processor. To YAML they are letters.
_ODD = "[\u00a0\u2000-\u200b\u202f\u205f\u3000\ufeff]"
_ODD_AS_SYNTAX = re.compile(rf"(?:^|[-:,\"'\]}}]) *{_ODD}|{_ODD}(?:$|#)")
_ODD_IN_VALUE = re.compile(rf"(?:^-?|:){_ODD}|{_ODD}(?:$|#)")
_ODD_PROBLEM = "a no-break or other special space, which YAML does not take for a space. Type a plain one, or quote it"
_NO_COLON = re.compile(r"\s*[,}]")  # to YAML, {a:1} has the key "a:1", and {a: 0,5} has the key 5


class _Constructor(SafeConstructor):
    """`007` and `2026-01-31` are names, and stay text. A key that needs a number still reads `007` as 7."""

    def integer(self, node: ScalarNode) -> Any:
        return node.value if re.match(r"0[\d_]", node.value) else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.integer)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


@dataclass
class _Extent:
    """Of a value with its aliases written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0


def parse_yaml(text: str, place: str, is_text: Callable[[Key], bool] = lambda _: False) -> Any:
    """A number under a key that `is_text` keeps its spelling: `1.10` is another name than `1.1`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        _check(text, place)
        if (root := yaml.compose(text)) is None:
            return None
        _keep_spelling(root, (), is_text)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        raise InputError(f"{place}, {_explain(error, text)}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{place}, line {line}: the character U+{error.character:04X} is not allowed") from None
    except (YAMLError, ValueError, TypeError, LookupError):
        raise InputError(f"{place} is not valid YAML: a key is not text, or a value does not fit its type") from None


def _keep_spelling(node: Node, key: Key, is_text: Callable[[Key], bool]) -> None:
    if isinstance(node, MappingNode):
        for name, value in node.value:
            _keep_spelling(value, (*key, str(name.value)), is_text)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _keep_spelling(item, key, is_text)
    elif str(node.tag).endswith((":int", ":float")) and is_text(key):
        node.tag = "tag:yaml.org,2002:str"


def _check(text: str, place: str) -> None:
    """Refuse what is past the limits before any of it is built: a few lines of aliases can stand for gigabytes."""
    anchors: dict[str | None, _Extent] = {}
    around: list[tuple[str | None, _Extent]] = [(None, _Extent(0))]
    for before, event in pairwise(YAML(typ="safe", pure=True).parse(text)):
        here = f"{place}, line {event.start_mark.line + 1}"
        if isinstance(event, CollectionStartEvent):
            around.append((event.anchor, _Extent(depth=1)))
            anchors[event.anchor] = _Extent(depth=MAX_DEPTH + 1)  # until it ends, an alias would put it in itself
            if len(around) - 1 > MAX_DEPTH:
                raise InputError(f"{here} {TOO_DEEP}")
            continue
        if isinstance(event, CollectionEndEvent):
            anchor, extent = around.pop()
        elif isinstance(event, AliasEvent):
            anchor, extent = None, anchors.get(event.anchor, _Extent())
        elif isinstance(event, ScalarEvent):
            anchor, extent = event.anchor, _Extent(characters=len(event.value))
            if not event.style and _ODD_IN_VALUE.search(event.value):
                raise InputError(f"{place}, line {_odd_line(text, event)}: {_ODD_PROBLEM}")
            if (
                isinstance(before, ScalarEvent)
                and not event.value
                and not event.style
                and _NO_COLON.match(text, before.end_mark.index)
            ):
                raise InputError(
                    f"{here}: a key in braces has no value. Put a space after `:`, and quote text with `,`"
                )
        else:
            continue
        anchors[anchor], holder = extent, around[-1][1]
        holder.values += extent.values
        holder.characters += extent.characters
        holder.depth = max(holder.depth, extent.depth + 1)
        if len(around) - 1 + extent.depth > MAX_DEPTH:
            raise InputError(f"{here} {TOO_DEEP}")
        if holder.characters > MAX_BYTES:
            raise InputError(f"{here} {TOO_LARGE}, with its aliases written out")
        if holder.values > _MAX_VALUES:
            raise InputError(f"{here} has more than the limit of {_MAX_VALUES:,} values, with its aliases written out")


def _odd_line(text: str, event: ScalarEvent) -> int:
    """A value without quotes may go on over several lines."""
    before = re.split(_ODD, text[event.start_mark.index :], maxsplit=1)[0]
    return int(event.start_mark.line) + before.count("\n") + 1


def _explain(error: MarkedYAMLError, text: str) -> str:
    last = error.problem_mark.line
    problem = str(error.problem).partition(" with value ")[0].replace("found duplicate key", "repeated key")
    if "'\\t'" in problem:
        problem += ". Indent with spaces"
    elif not problem.startswith("repeated key"):
        # The parser may stumble only on the next line that has something on it.
        lines = [(number, line) for number, line in enumerate(text.split("\n")[: last + 1], 1) if line.strip(" ")]
        began = error.context_mark.line + 1 if error.context_mark else 0
        for number, line in [each for each in lines if each[0] == began] + lines[-2:]:
            if _ODD_AS_SYNTAX.search(line):
                return f"line {number}: {_ODD_PROBLEM} (line {last + 1}: {problem})"
    return f"line {last + 1}: {problem}"
