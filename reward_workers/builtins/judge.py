"""A language model's verdict on a response, from any OpenAI-compatible endpoint."""

import json
import re
from collections import Counter
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from infra.messages.sample import Chat, Sample, text_of
from infra.serving.router import Router
from infra.serving.templates import PLACEHOLDER, fill
from reward_workers.results import Result

_FENCED = re.compile(r"\s*```(?:json)?\n(.*)```\s*", re.DOTALL)


class _Verdict(BaseModel):
    score: float = Field(strict=True, allow_inf_nan=False)


class Judge:
    def __init__(
        self,
        router: Router,
        template: str,
        pattern: str | None = None,
        labels: dict[str, float] | None = None,
        scale: tuple[float, float] = (0, 1),
        attempts: int = 2,
        request: dict[str, Any] | None = None,
    ) -> None:
        self._router, self._template, self._attempts = router, template, int(attempts)
        self._pattern = None if pattern is None else re.compile(pattern)
        self._labels = {str(label).casefold(): float(value) for label, value in (labels or {}).items()}
        self._low, self._high = map(float, scale)
        self._request = {"model": router.model, **(request or {})}
        if not {"response", "conversation"}.intersection(PLACEHOLDER.findall(template)):
            raise ValueError("the template has neither {response} nor {conversation}, so the judge would not see it")
        if self._low >= self._high or self._attempts < 1 or (labels and pattern is None):
            raise ValueError("scale must be [lowest, highest], attempts at least 1, and labels need a pattern")

    async def __call__(self, sample: Sample) -> Result:
        """A verdict that cannot be read is asked for again, and is a failure in the end."""
        body = {**self._request, "messages": [{"role": "user", "content": self._fill(sample)}]}
        spent: Counter[str] = Counter()
        for _ in range(self._attempts):
            reply = await self._router.post("/v1/chat/completions", body)
            usage = reply.get("usage") or {}
            spent.update({f"judge_{kind}": usage.get(kind) or 0 for kind in ("prompt_tokens", "completion_tokens")})
            choice = (reply.get("choices") or [{}])[0]
            text = text_of(choice.get("message") or {})
            try:
                return Result(self._read(text), {**spent, "verdict": text[:2000]})
            except ValueError as error:
                cut_off = ", and it was cut off" * (choice.get("finish_reason") == "length")
                problem = f"unreadable verdict: {error}{cut_off}: {text!r:.300}"
        return Result(metrics=dict(spent), error=problem)

    def _fill(self, sample: Sample) -> str:
        values = {
            **sample.extra,
            **sample.evidence,
            "prompt": sample.prompt if isinstance(sample.prompt, str) else _transcript(sample.prompt),
            "response": sample.response,
            "conversation": _transcript(sample.messages),
            "ground_truth": sample.ground_truth,
            "data_source": sample.data_source,
        }
        return fill(self._template, values)

    def _read(self, text: str) -> float:
        if self._pattern is None:
            fenced = _FENCED.fullmatch(text)
            try:
                score = _Verdict.model_validate_json(fenced[1] if fenced else text).score
            except ValidationError:
                raise ValueError('it is not JSON with a number as its "score"') from None
        else:
            if not (matches := list(self._pattern.finditer(text))):
                raise ValueError("the pattern is not in it")
            found = (matches[-1][min(1, self._pattern.groups)] or "").strip()
            if self._labels and found.casefold() not in self._labels:
                raise ValueError(f"{found!r:.50} is not one of the labels")
            score = self._labels[found.casefold()] if self._labels else float(found)
        if not self._low <= score <= self._high:
            raise ValueError(f"{score:g} is outside the scale from {self._low:g} to {self._high:g}")
        return (score - self._low) / (self._high - self._low)


def _transcript(chat: Chat) -> str:
    def line(message: dict[str, Any]) -> str:
        calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
        return f"{message.get('role')}: {text_of(message)}{calls}"

    return "\n\n".join(map(line, chat))
