"""From the config's agents to loops that can be called."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agent_workers.conversation import Conversation
from infra import usercode
from infra.errors import InputError
from infra.serving.chat_model import ChatModel
from infra.serving.router import Router
from infra.serving.waits import Waits
from infra.settings.schema import AgentSettings
from infra.streams.broker import Broker

BUILTINS = {
    "single_turn": "agent_workers.loops:single_turn",
    "tools": "agent_workers.loops:ToolLoop",
    "user": "agent_workers.loops:UserLoop",
}


class Agent:
    def __init__(
        self,
        name: str,
        settings: AgentSettings,
        broker: Broker,
        search: Sequence[str],
        on_outage: Callable[[str], None],
    ) -> None:
        """Raises InputError unless the loop loads, and takes its arguments."""
        self.name, self.timeout, self.waits = name, settings.timeout, Waits.for_outages(on_outage)
        try:
            self._router = settings.server and Router(settings.server, broker, self.waits, settings.timeout)
            self._target = usercode.resolve(settings.use, BUILTINS, search)
            self._kwargs = {**self._services(settings), **settings.kwargs}
            self._check()
        except InputError as error:
            raise InputError(f"agent {name!r}: {error}") from error

    def __call__(self, chat: Conversation) -> Awaitable[Any]:
        """A class is built anew for each conversation, so that none sees another's state."""
        is_class = inspect.isclass(self._target)
        running: Awaitable[Any] = self._target(**self._kwargs)(chat) if is_class else self._target(chat, **self._kwargs)
        return running

    async def close(self) -> None:
        if self._router:
            await self._router.transport.close()

    def _services(self, settings: AgentSettings) -> dict[str, Any]:
        parameter = inspect.signature(self._target).parameters.get("chat_model")
        if parameter and not self._router and parameter.default is parameter.empty:
            raise InputError("it needs a `server`, as in server: {model: NAME, urls: [URL]}")
        if self._router and not parameter:
            raise InputError(f"it has a `server`, and {settings.use} has no parameter `chat_model` to get it by")
        return {"chat_model": ChatModel(self._router)} if self._router else {}

    def _check(self) -> None:
        loop, kwargs = self._target, self._kwargs
        try:
            if inspect.isclass(loop):
                loop, kwargs = loop(**kwargs), {}
            if not usercode.is_async(loop):
                raise InputError("a loop is `async def loop(chat)`, or a class with `async def __call__(self, chat)`")
            inspect.signature(loop).bind(None, **kwargs)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"it cannot take a conversation and its kwargs: {type(error).__name__}: {error}"
            ) from error
