"""A reward model on vLLM replicas. Each sample is a request of its own: vLLM batches them, and one fails alone."""

from typing import Any

from infra.errors import ServerError
from infra.messages.sample import Sample
from infra.serving.replies import json_object
from infra.serving.router import Router
from reward_workers.models.inputs import Reader


class ServedModel:
    def __init__(self, router: Router, name: str | None = None, **reading: Any) -> None:
        self._router, self._reader = router, Reader(name or router.tokenizer, **reading)

    async def __call__(self, sample: Sample) -> dict[str, Any]:
        item = self._reader.read(sample)
        request = {"model": self._router.model, "use_activation": False}  # or the logit would go through a sigmoid
        if len(item.texts) == 2:  # only this route gives a pair's second text its own token type
            pair = {"queries": item.texts[0], "documents": item.texts[1]}
            return item.scored((await self._ask("/score", request | pair))["score"])
        result = await self._ask("/classify", request | {"input": item.features["input_ids"]})
        return item.scored(result["probs"][self._reader.label])

    async def _ask(self, path: str, request: dict[str, Any]) -> dict[str, Any]:
        reply = await self._router.post(path, request)
        match json_object(reply.body):
            case {"data": [dict(result), *_]}:
                return result
        raise ServerError(f"expected a JSON object with `data`, and it {self._router.transport.describe(reply)}")
