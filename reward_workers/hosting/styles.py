"""Telling from a function's parameters how it wants to be called."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

from infra.errors import InputError
from infra.messages.sample import Chat, Sample, is_prefilled

Scope = Literal["sample", "group", "group in training"]

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_STYLES = (
    "A reward is `f(sample)`, `f(samples)`, verl's `f(data_source, solution_str, ground_truth, extra_info)` "
    "or TRL's `f(prompts, completions, **columns)`, and gets further arguments from its `kwargs`"
)


@dataclass(slots=True)
class Item:
    """A sample, and what only some styles need with it."""

    sample: Sample
    context: dict[str, Any] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    """Metrics that the function reported on the side."""


@dataclass(frozen=True)
class Style:
    call: Callable[[Sequence[Item]], Any]
    takes_many: bool = False
    """It returns a list. Otherwise it is called with one item."""
    scope: Scope = "sample"
    wants_tokens: bool = False


@dataclass(frozen=True)
class RunFacts:
    steps: int = 0
    truth_column: str | None = None
    """The column that became `ground_truth`. A function for TRL knows it by this name."""


def style_of(function: Callable[..., Any], kwargs: Mapping[str, Any], facts: RunFacts) -> Style:
    parameters = inspect.signature(function).parameters
    if "completions" in parameters:
        return _trl(function, kwargs, facts)
    if "solution_str" in parameters:
        call = by_name(function, _VERL, kwargs)
        return Style(lambda items: call(_verl_values(items[0].sample)))
    if "solution_strs" in parameters:
        call = by_name(function, [f"{name}s" for name in _VERL], kwargs)

        def call_with_lists(items: Sequence[Item]) -> Any:
            rows = [_verl_values(item.sample) for item in items]
            return call({f"{name}s": [row[name] for row in rows] for name in _VERL})

        return Style(call_with_lists, takes_many=True)
    _check_call(function, [None], kwargs, _STYLES)
    if next(iter(parameters.values())).kind is inspect.Parameter.VAR_POSITIONAL:
        raise InputError("it takes `*args`, which hides its style. If a decorator wraps it, use functools.wraps there")
    if next(iter(parameters)) == "samples":
        scope: Any = getattr(function, "_scope", "group")
        return Style(lambda items: function([item.sample for item in items], **kwargs), True, scope)
    return Style(lambda items: function(items[0].sample, **kwargs))


def manager_style(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Style:
    advice = "A manager takes any of `sample`, `rewards`, `weights` and `metrics`, and its `manager_kwargs`"
    call = by_name(function, ("sample", "rewards", "weights", "metrics"), kwargs, advice)
    return Style(lambda items: call({"sample": items[0].sample, **items[0].context}))


def accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def by_name(
    function: Callable[..., Any], offered: Sequence[str], kwargs: Mapping[str, Any], advice: str = _STYLES
) -> Callable[[Mapping[str, Any]], Any]:
    """Call the function with those of the `offered` values that it takes."""
    wanted = [name for name in offered if accepts(function, name)]
    _check_call(function, [], {**dict.fromkeys(wanted), **kwargs}, advice)
    return lambda values: function(**{**{name: values[name] for name in wanted}, **kwargs})


def _check_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], advice: str) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"it cannot be called: {error}. {advice}") from error


def _verl_values(sample: Sample) -> dict[str, Any]:
    extra_info = sample.extra.get("extra_info")
    extra_info = (extra_info if isinstance(extra_info, dict) else sample.extra) | sample.evidence
    return dict(zip(_VERL, (sample.data_source, sample.response, sample.ground_truth, extra_info), strict=True))


def _trl(function: Callable[..., Any], kwargs: Mapping[str, Any], facts: RunFacts) -> Style:
    named = set(inspect.signature(function).parameters)
    takes_any = accepts(function, "**")
    if unknown := [name for name in kwargs if not accepts(function, name)]:
        raise InputError(f"it cannot be called: it has no parameter {unknown[0]!r}, which is in its kwargs")

    def call(items: Sequence[Item]) -> Any:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for item, value in zip(items, values, strict=True):
                item.logged[column] = value

        samples = [item.sample for item in items]
        rows = [_trl_columns(sample, facts) for sample in samples]
        values: dict[str, Any] = {
            name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}
        }
        values |= {
            "prompts": [sample.prompt for sample in samples],
            "completions": [_trl_completion(sample) for sample in samples],
            "completion_ids": [_completion_ids(item) for item in items],
            "trainer_state": SimpleNamespace(global_step=max(0, (samples[0].step or 0) - 1), max_steps=facts.steps),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(items)),
        }
        return function(**{**{name: value for name, value in values.items() if takes_any or name in named}, **kwargs})

    return Style(call, True, "group in training", wants_tokens=accepts(function, "completion_ids"))


def _trl_columns(sample: Sample, facts: RunFacts) -> dict[str, Any]:
    known = {"ground_truth": sample.ground_truth, "data_source": sample.data_source}
    known[facts.truth_column or "ground_truth"] = sample.ground_truth
    return {name: value for name, value in known.items() if value is not None} | sample.extra | sample.evidence


def _trl_completion(sample: Sample) -> str | Chat:
    """Text for a text prompt, and the messages that follow a chat prompt."""
    if isinstance(sample.prompt, str):
        return sample.response
    if sample.messages[: len(sample.prompt)] == sample.prompt and not is_prefilled(sample.prompt):
        return sample.messages[len(sample.prompt) :]
    return [{"role": "assistant", "content": sample.response}]


def _completion_ids(item: Item) -> Any:
    if not item.context.get("tokens"):
        return item.sample.extra.get("completion_ids")
    from infra.messages.tokens import Tokens  # NumPy is for those who ask

    tokens = Tokens.unpack(item.context["tokens"])
    return tokens.ids[tokens.prompt_length :].tolist()
