"""Running the tool calls in a model's replies, within limits."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from agent_workers.conversation import Conversation
from agent_workers.hosting.timeouts import timeout_paused, wait_for_outage
from agent_workers.recording.transcript import Reply
from agent_workers.replies.calls import ToolCall
from agent_workers.tools.arguments import ToolError
from agent_workers.tools.tool import Tool
from infra import usercode
from infra.errors import InputError, RunError, Unavailable

BUILTINS = {"calculator": "agent_workers.tools.calculator:calculator", "python": "agent_workers.tools.python:Python"}

_SLOTS: WeakKeyDictionary[Tool, asyncio.Semaphore] = WeakKeyDictionary()


class Tools:
    """A set of tools for the model to call. A tool is a typed function, sync or async:

        def weather(city: str) -> str:
            '''Today's weather in a city.'''

        async def loop(chat: Conversation) -> None:
            answer = await Tools([weather, "calculator"]).converse(chat)

    A malformed call, an exception and a time-out each go back to the model as the call's result.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any] | str | Mapping[str, Any]],
        *,
        max_turns: int = 8,
        max_calls: int = 8,
        tool_timeout: float = 30.0,
        max_output: int = 2000,
    ) -> None:
        """A tool is a function, a name as in a reward's `use`, or `{"use": NAME, "kwargs": {…}}`.

        With a key `schema`, that JSON describes the tool, and `use`, a name or a function, needs no type annotations.

        `max_turns` limits the replies in one `converse`, `max_calls` the calls in one reply, `tool_timeout` the seconds
        for one call, and `max_output` the characters of one result.
        """
        if (
            any(type(limit) is not int or limit < 1 for limit in (max_turns, max_calls, max_output))
            or tool_timeout <= 0
        ):
            raise ValueError("max_turns, max_calls and max_output must be whole numbers, and all limits above 0")
        listed = [_resolve_tool(entry) for entry in ([tools] if isinstance(tools, str) else tools)]
        self._tools = {tool.name: tool for tool in listed}
        if not listed or len(self._tools) < len(listed):
            raise ValueError(f"expected one or more tools with different names, not {[tool.name for tool in listed]}")
        self._max_turns = max_turns
        self._max_calls = max_calls
        self._timeout = tool_timeout
        self._max_output = max_output

    async def converse(self, chat: Conversation) -> Reply:
        """Have the model reply, and run its calls, until a reply has no call. Return that reply.

        At the limit on turns, the last reply's calls are not run, and its `stop_reason` is "turns".
        Unless `chat` is a fork, each call is recorded in `chat.evidence["tool_calls"]`.
        """
        chat._offer_tools([tool.schema for tool in self._tools.values()])
        recorded_calls = [] if chat._is_fork else chat.evidence.setdefault("tool_calls", [])
        for turns_left in range(self._max_turns - 1, -1, -1):
            reply = await chat.generate()
            if reply.stop_reason == "length" or not (calls := chat._transcript.calls(limit=self._max_calls + 1)):
                return reply
            if not turns_left:
                break
            if len(calls) > self._max_calls:
                calls[-1] = ToolCall(problem=f"only the first {self._max_calls} calls of a reply are run")
            results = await asyncio.gather(*(self._run_call(call, chat) for call in calls))
            for call, (result, failed) in zip(calls, results, strict=True):
                shown = _shortened(f"Error: {result}" if failed else result, self._max_output)
                chat.add("tool", shown)
                recorded_calls.append({"name": call.name, "result": shown, "failed": failed})
        return replace(reply, stop_reason="turns")

    async def _run_call(self, call: ToolCall, chat: Conversation) -> tuple[str, bool]:
        """Run one call, and return its result as text, and whether that result is an error."""
        if call.problem or (tool := self._tools.get(call.name)) is None:
            return call.problem or f"there is no tool {call.name!r}. The tools are {', '.join(self._tools)}", True
        while True:
            try:
                async with _slot_for(tool), asyncio.timeout(self._timeout) as deadline:
                    result = await tool.call(call.arguments, chat)
                return result if isinstance(result, str) else to_json(result, fallback=str).decode(), False
            except Unavailable as outage:
                await wait_for_outage(outage.delay, f"the tool {tool.name!r}: {outage}")
            except ToolError as error:
                return str(error), True
            except RunError:
                raise
            except (Exception, SystemExit) as error:
                late = f"the tool did not answer within {self._timeout:g} s"
                return late if deadline.expired() else f"{type(error).__name__}: {error}".removesuffix(": "), True


@contextlib.asynccontextmanager
async def _slot_for(tool: Tool) -> AsyncIterator[None]:
    """Wait until the tool's `concurrency`, which all conversations share, allows a call. The time-out is paused."""
    async with contextlib.AsyncExitStack() as stack:
        if tool.concurrency:
            with timeout_paused():
                await stack.enter_async_context(_SLOTS.setdefault(tool, asyncio.Semaphore(tool.concurrency)))
        yield


def _resolve_tool(entry: Any) -> Tool:
    match entry:
        case str():
            return _load_tool(entry, "{}", "null")
        case {"use": str(use), **rest} if set(rest) <= {"kwargs", "schema"}:
            return _load_tool(use, json.dumps(rest.get("kwargs") or {}), json.dumps(rest.get("schema")))
        case {"use": function, **rest} if callable(function) and set(rest) <= {"kwargs", "schema"}:
            return Tool(function, entry.get("kwargs") or {}, entry.get("schema"))
        case _ if callable(entry):
            return _tool_of_function(entry)
    raise ValueError(f"a tool is a function, a name or {{use: NAME, kwargs: …, schema: …}}, not {entry!r:.80}")


@lru_cache(maxsize=256)
def _tool_of_function(function: Callable[..., Any]) -> Tool:
    return Tool(function, {})


@lru_cache(maxsize=256)
def _load_tool(use: str, kwargs_json: str, schema_json: str) -> Tool:
    """Load a tool by its name. A class is instantiated once, and all conversations share the instance."""
    kwargs, schema = json.loads(kwargs_json), json.loads(schema_json)
    try:
        target = usercode.resolve(use, BUILTINS)
    except InputError as error:
        raise InputError(f"tools: {error}") from error
    return Tool(target(**kwargs), {}, schema) if isinstance(target, type) else Tool(target, kwargs, schema)


def _shortened(text: str, limit: int) -> str:
    """Leave out the middle of a text that is too long. The end is kept, since it says most in a program's output."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - limit // 2]}\n[{len(text) - limit} characters left out]\n{text[len(text) - limit // 2 :]}"
