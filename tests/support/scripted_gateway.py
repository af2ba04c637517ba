"""A gateway on loopback with a scripted policy behind it, and the real SDKs as its clients."""

import asyncio
import contextlib
import ssl
from dataclasses import dataclass

import aiohttp
import anthropic
import openai

from agent_workers.gateway.server import Gateway
from agent_workers.gateway.types import ChatMessage, ChatResult
from agent_workers.replies.calls import ToolCall
from infra.settings.schema import GatewaySettings

AWKWARD_TEXT = ' "é" 😀\n\ndata: [DONE]\r\nevent: error\u2028\x85\x00 \\n '
CALLS = (
    ToolCall("add", {"a": 1, "b": [2.5, None, False], "big": 10**30}, id="abc123XYZ"),
    ToolCall("note", {"text": AWKWARD_TEXT}, id="call_2"),
    ToolCall("now", {}, id="call_3"),
)
FULL_REPLY = ChatMessage("assistant", AWKWARD_TEXT, "Let me\nthink.", CALLS)
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them takes longer than a test.


class ScriptedEndpoint:
    """A PolicyEndpoint that records its requests. A test sets the attributes that decide the next reply."""

    model = "org/policy"

    def __init__(self, message):
        self.message = message
        self.stop_reason = "end"
        self.refusal = None  # raised at once
        self.failure = None  # raised in place of the result
        self.may_reply = asyncio.Event()
        self.may_reply.set()
        self.arrivals = asyncio.Semaphore(0)
        self.requests, self.digests, self.retries, self.tasks, self.waits = [], [], [], [], []
        self._conversations = {}

    def reply_to(self, request, digest, *, is_retry):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        self.digests.append(digest)
        self.retries.append(is_retry)
        self.tasks.append(asyncio.create_task(self._generate(request, f"r{len(self.requests)}")))
        self.arrivals.release()
        self.waits.append(asyncio.shield(self.tasks[-1]))
        return self.waits[-1]

    async def _generate(self, request, result_id):
        await self.may_reply.wait()
        if self.failure:
            raise self.failure
        self._conversations[result_id] = (*request.messages, self.message)
        return ChatResult(
            id=result_id,
            message=self.message,
            stop_reason=self.stop_reason,
            stop_string="END" if self.stop_reason == "stop" else None,
            prompt_tokens=11,
            completion_tokens=7,
            reasoning_tokens=3,
        )

    def count_tokens(self, request):
        return 100 * len(request.tools) + len(request.messages)

    def conversation_of(self, result_id):
        return self._conversations.get(result_id)


@dataclass
class ScriptedGateway:
    gateway: Gateway
    serving: asyncio.Task
    endpoint: ScriptedEndpoint
    key: str
    openai: openai.AsyncOpenAI
    anthropic: anthropic.AsyncAnthropic
    http: aiohttp.ClientSession

    @property
    def request(self):
        """The last request that reached the endpoint."""
        return self.endpoint.requests[-1]

    def send(self, route, method="POST", **options):
        """Send a request without an SDK."""
        options.setdefault("headers", {"Authorization": f"Bearer {self.key}"})
        return self.http.request(method, f"{self.gateway.base_url}/{route}", **options)

    async def error_of(self, route, method="POST", **options):
        """Return the status and the details of the error that a request gets."""
        async with self.send(route, method, **options) as response:
            return response.status, (await response.json())["error"]


@contextlib.asynccontextmanager
async def served(message=FULL_REPLY, **settings):
    """Serve a policy that always gives the same reply. The SDKs validate every reply against their own types."""
    gateway, endpoint = Gateway(GatewaySettings(**settings)), ScriptedEndpoint(message)
    key = gateway.issue_key(endpoint)
    serving = asyncio.create_task(gateway.serve())
    options = {"base_url": gateway.base_url, "api_key": key, "max_retries": 0, "_strict_response_validation": True}
    direct = {"trust_env": False, "verify": _NO_CERTIFICATES}
    try:
        async with (
            openai.AsyncOpenAI(**options, http_client=openai.DefaultAsyncHttpxClient(**direct)) as first,
            anthropic.AsyncAnthropic(**options, http_client=anthropic.DefaultAsyncHttpxClient(**direct)) as second,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        ):
            yield ScriptedGateway(gateway, serving, endpoint, key, first, second, http)
    finally:
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
