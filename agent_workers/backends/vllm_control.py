"""A client for the routes that control a vLLM server: its weight version, its weights, pausing and sleeping."""

import asyncio
import json
from pathlib import Path
from typing import Any, NamedTuple

from infra.errors import RunError
from infra.serving.replicas import Replica
from infra.serving.responses import HttpResponse
from infra.serving.retries import ResponseKind, RetryDecision, RetryPolicy, classify
from infra.serving.transport import HttpRequest, ReplicaTimeout, Transport

CHECK_SECONDS = 2.0
"""The time between two checks of an idle replica."""
RESPONSE_SECONDS = 60.0
"""The time-out of a quick control request."""
LOAD_SECONDS = 1800.0
"""The time-out of a control request that moves weights."""
COMPLETIONS = "/v1/completions"

_CACHE_RESET_ATTEMPTS = 10
_DRY_RUN_SECONDS = 10.0


class ReplicaUnavailable(Exception):
    """The error of a control request that met an outage. The replica's next check starts again from the beginning."""


class ModelList(NamedTuple):
    """The models that a vLLM server serves."""

    base: str
    context: int
    """The most tokens that a request and its reply may have together."""
    adapters: list[str]


class ProbeResponse(NamedTuple):
    """A server's answer for one passage of the weight probe."""

    prompt_log_probs: list[float]
    """The log-probability of each token of the passage but the first."""
    sampled_log_prob: float
    """The log-probability of one more token, drawn with `top_k: 1`. It is 0 if it reflects that setting."""


class VllmControl:
    """A client for the control routes of one vLLM server.

    Each method raises ReplicaUnavailable for an outage, and RunError if the server refuses the request.
    """

    def __init__(self, replica: Replica, transport: Transport) -> None:
        self._replica = replica
        self._transport = transport

    async def models(self) -> ModelList:
        listed = (await self._request("GET", "/v1/models"))["data"]
        base = next(model for model in listed if not model.get("parent"))
        return ModelList(base["id"], base["max_model_len"], [model["id"] for model in listed if model.get("parent")])

    async def weight_version(self) -> str:
        return str((await self._request("GET", "/weight_info"))["weight_version"])

    async def set_weight_version(self, version: str) -> None:
        await self._request("POST", "/update_weight_version", {"new_version": version})

    async def is_asleep(self) -> bool:
        """Return whether the server sleeps or is paused. vLLM does not tell the two apart."""
        return bool((await self._request("GET", "/is_sleeping"))["is_sleeping"])

    async def sleep(self) -> None:
        """Move the weights to the host's memory. This does no harm to a server that already sleeps."""
        await self._request("POST", "/sleep?level=1", seconds=LOAD_SECONDS)

    async def wake_up(self) -> None:
        await self._request("POST", "/wake_up", seconds=LOAD_SECONDS)

    async def pause(self) -> None:
        """Stop generating, and abort the requests in flight."""
        await self._request("POST", "/pause?mode=abort")

    async def resume(self) -> None:
        await self._request("POST", "/resume")

    async def reset_prefix_cache(self) -> None:
        for _ in range(_CACHE_RESET_ATTEMPTS):
            if (await self._request("POST", "/reset_prefix_cache?reset_running_requests=true"))["success"]:
                return
            await asyncio.sleep(0.2)
        raise RunError(f"{self._replica.url} cannot reset its prefix cache, which the old weights filled")

    async def reload_weights(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self._load("/collective_rpc", body, _advice_on_loading(folder))

    async def load_adapter(self, name: str, folder: Path) -> None:
        flags = "--enable-lora, --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        body = {"lora_name": name, "lora_path": str(folder)}
        await self._load("/v1/load_lora_adapter", body, f"{_advice_on_loading(folder)}, with {flags}")

    async def unload_adapter(self, name: str) -> None:
        await self._request("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def score_passage(self, model: str, ids: list[int]) -> ProbeResponse:
        """Return the server's log-probabilities of one passage of the weight probe."""
        body = {"model": model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0, "logprobs": 0}
        body |= {"temperature": 1, "top_k": 1, "repetition_penalty": 1}
        [choice] = (await self._request("POST", COMPLETIONS, body, seconds=LOAD_SECONDS))["choices"]
        positions = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
        prompt_log_probs = [candidates[str(token)]["logprob"] for token, candidates in positions]
        return ProbeResponse(prompt_log_probs, choice["logprobs"]["token_logprobs"][0])

    async def _load(self, path: str, body: dict[str, Any], advice: str) -> None:
        """Ask the server to load files. vLLM answers 500 if it cannot, and a retry would only fail again."""
        policy = RetryPolicy({500: ResponseKind.MISCONFIGURED})
        await self._request("POST", path, body, seconds=LOAD_SECONDS, policy=policy, advice=advice)

    async def _request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        seconds: float | None = None,
        policy: RetryPolicy | None = None,
        advice: str = "",
    ) -> Any:
        """Make one attempt, and return the response's JSON, if it has any. The run needs every control request."""
        request = HttpRequest(method, path, b"" if body is None else json.dumps(body).encode())
        try:
            response = await self._transport.exchange(self._replica, request, seconds or RESPONSE_SECONDS)
        except ReplicaTimeout:
            self._replica.back_off("does not answer", RESPONSE_SECONDS + 2 * CHECK_SECONDS)
            raise ReplicaUnavailable from None
        decision = await (policy or RetryPolicy()).decide(response)
        if response is None or decision is RetryDecision.RETRY:
            raise ReplicaUnavailable
        if decision is not RetryDecision.ACCEPT:
            raise RunError(describe_refusal(self._transport, self._replica.url, path, response, advice))
        return json.loads(response.body) if response.content_type == "application/json" and response.body else None


async def check_control_routes(transport: Transport, url: str) -> None:
    """Raise RunError unless the server answers now, on the routes that show that its weights can be updated."""
    for path in ("/v1/models", "/weight_info"):
        try:
            response = await transport.ask_once(url, HttpRequest("GET", path), _DRY_RUN_SECONDS)
        except TimeoutError:
            response = None
        if response is None:
            raise RunError(f"rollout.urls: {url} does not answer")
        if classify(response) is not ResponseKind.SUCCESS:
            raise RunError(f"rollout.urls: {describe_refusal(transport, url, path, response)}")


def describe_refusal(transport: Transport, url: str, path: str, response: HttpResponse, advice: str = "") -> str:
    """Return the error message for a request that a server has refused, with advice on what to do."""
    route = path.partition("?")[0]
    return f"{url.rstrip('/')}{route} {transport.describe(response)}. {advice or _advice_on(response.status, route)}"


def _advice_on(status: int, route: str) -> str:
    if status == 404:
        return "Is the URL that of a vLLM server?" if route == "/v1/models" else "It needs VLLM_SERVER_DEV_MODE=1"
    return "Check rollout.api_key_env" if status in (401, 403) else "Its log may say more"


def _advice_on_loading(folder: Path) -> str:
    return f"It must see {folder} under that path (see docs/weights.md), and serve the run's model"
