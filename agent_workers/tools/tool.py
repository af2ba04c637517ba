"""A function as a tool that the model may call."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from agent_workers.hosting.threads import CallThread
from agent_workers.tools.arguments import CHAT_PARAMETER, SchemaArguments, TypedArguments
from infra import usercode

_DEFAULT_SYNC_CONCURRENCY = 64


class Tool:
    """One function that the model may call, with the schema that describes it to the model."""

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any], schema: Any = None) -> None:
        """The model does not see `kwargs`. Without a `schema`, the function's signature describes the tool."""
        self._arguments = TypedArguments(function, kwargs) if schema is None else SchemaArguments(schema)
        self.name: str = self._arguments.described["name"]
        self.schema = {"type": "function", "function": self._arguments.described}
        self._function = function
        self._kwargs = kwargs
        self._is_async = usercode.is_async(function)
        self.concurrency: int | None = getattr(
            function, "concurrency", None if self._is_async else _DEFAULT_SYNC_CONCURRENCY
        )

    async def call(self, arguments: Mapping[str, Any], chat: Any) -> Any:
        """Check the arguments, and call the function. Raises ToolError, or whatever the function raises."""
        conversation = {CHAT_PARAMETER: chat} if self._arguments.takes_chat else {}
        call = partial(self._function, **self._arguments.check(arguments), **self._kwargs, **conversation)
        if self._is_async:
            result = call()
        else:
            with CallThread() as thread:
                result = await thread.call(call)
        return await result if inspect.isawaitable(result) else result
