"""The filters and the order of a list of samples, as an address gives them, and as SQL."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from infra.errors import InputError

Whole = Annotated[int, Field(ge=0, lt=2**31)]

_CONDITIONS = {
    "kind": "kind = $kind",
    "batch": "batch = $batch",
    "first": "step >= $first",
    "last": "step <= $last",
    "group": "group_id = $group",
    "prompt": "prompt_key = $prompt",
    "source": "source = $source",
    "stop": "stop = $stop",
    "outcome": "outcome = $outcome",
    "cause": "cause = $cause",
    "differ": "rewards_differ = $differ",
    "dropped": "dropped = $dropped",
    "min_tokens": "tokens >= $min_tokens",
    "max_tokens": "tokens <= $max_tokens",
    "min_shadow": "shadow >= $min_shadow",
    "max_shadow": "shadow <= $max_shadow",
    "shadow_outcome": "shadow_outcome = $shadow_outcome",
    "shadow_cause": "shadow_cause = $shadow_cause",
}
_SEARCHES = {
    "all": "(contains(replies, $text) OR contains(context, $text))",
    "replies": "contains(replies, $text)",
    "context": "contains(context, $text)",
}
_SORTED_COLUMNS = ("step", "reward", "tokens", "staleness", "source", "stop", "outcome", "cause", "shadow", "gap")
_NEED_A_POOL = ("min_shadow", "max_shadow", "shadow_outcome", "shadow_cause")


class SampleFilter(BaseModel):
    """The part of an address that selects and orders samples. docs/dashboard.md describes each field."""

    model_config = ConfigDict(allow_inf_nan=False)

    q: str | None = Field(default=None, max_length=1000)
    within: Literal["all", "replies", "context"] = "all"
    kind: Literal["train", "eval", "offline"] | None = None
    batch: str | None = None
    first: Whole | None = None
    last: Whole | None = None
    group: str | None = None
    prompt: str | None = None
    source: str | None = None
    stop: str | None = None
    outcome: str | None = None
    cause: str | None = None
    differ: bool | None = None
    dropped: bool | None = None
    min_tokens: Whole | None = None
    max_tokens: Whole | None = None
    value: str = "reward"
    """The number that `min` and `max` limit: the sample's reward, or one of `reward/NAME` and `metrics/KEY`."""
    min: float | None = None
    max: float | None = None
    pool: str | None = None
    """A shadow pool. Only the samples that it has scored are listed."""
    min_shadow: float | None = None
    max_shadow: float | None = None
    shadow_outcome: str | None = None
    shadow_cause: str | None = None
    sort: str = "step"
    order: Literal["asc", "desc"] = "desc"
    page: Annotated[int, Field(ge=1, le=2000)] = 1

    @property
    def where(self) -> str:
        """The condition, whose parameters are in `parameters`. No text of the address becomes SQL."""
        uses_shadow = self.sort in ("shadow", "gap") or any(getattr(self, name) is not None for name in _NEED_A_POOL)
        if uses_shadow and self.pool is None:
            raise InputError("a filter or an order by shadow reward needs a `pool`")
        number = "reward" if self.value == "reward" else "numbers[$value]"
        known = _CONDITIONS | {"min": f"{number} >= $min", "max": f"{number} <= $max", "q": _SEARCHES[self.within]}
        return " AND ".join(sql for name, sql in known.items() if getattr(self, name) is not None) or "true"

    @property
    def sorted_by(self) -> str:
        if self.sort in _SORTED_COLUMNS:
            return self.sort
        if not self.sort.startswith(("reward/", "metrics/")):
            raise InputError(f"sort: expected reward/NAME, metrics/KEY or one of {', '.join(_SORTED_COLUMNS)}")
        return "numbers[$sort]"

    @property
    def parameters(self) -> dict[str, object]:
        return dict(self) | {"text": (self.q or "").lower()}
