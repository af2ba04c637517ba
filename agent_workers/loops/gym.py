"""The loop `gym`, in which the model acts in an environment that has Gymnasium's `reset` and `step`."""

import asyncio
import contextlib
import inspect
import pickle
import random
from collections.abc import AsyncIterator, Callable, Mapping
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pydantic_core import to_json

from agent_workers.conversation import Conversation
from agent_workers.hosting.threads import CallThread
from agent_workers.hosting.timeouts import timeout_paused
from agent_workers.loops.crashes import AgentCrash, checked_on_error
from infra import usercode
from infra.errors import RunError, ServerError, Unavailable

_SET_UP_LOCKS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
_INDEPENDENT: set[str] = set()
"""The kinds of environment that have been made and reset without the use of global random numbers."""


class GymLoop:
    """A loop that makes an environment for each rollout. Observations are the user's messages, and replies are actions.

    The environment's methods may be sync or async. Its sync methods all run on one thread.
    """

    def __init__(
        self, env: str, env_kwargs: Mapping[str, Any] | None = None, max_turns: int = 50, on_error: float | None = None
    ) -> None:
        if type(max_turns) is not int or max_turns < 1:
            raise ValueError("max_turns must be a whole number above 0")
        self._make_environment = partial(_load(env), **(env_kwargs or {}))
        self._kind = f"{env} {env_kwargs}"
        self._max_turns = max_turns
        self._on_error = checked_on_error(on_error)

    async def __call__(self, chat: Conversation) -> str | None:
        seed = chat._state.group_seed if chat.extra.get("seed") in (None, "") else int(chat.extra["seed"])
        options = {} if chat.extra.get("options") is None else {"options": chat.extra["options"]}
        async with contextlib.AsyncExitStack() as cleanup:
            thread = cleanup.enter_context(CallThread())
            async with _undisturbed_random_numbers(self._kind):
                environment = await _call(thread, self._make_environment)
                if hasattr(environment, "close"):
                    cleanup.push_async_callback(_call, thread, environment.close)
                start = await _call(thread, partial(environment.reset, seed=seed, **options))
            return await self._play(chat, environment, thread, start[0] if isinstance(start, tuple) else start)

    async def _play(self, chat: Conversation, environment: Any, thread: CallThread, observation: Any) -> str | None:
        for turn in range(1, self._max_turns + 1):
            chat.add("user", _as_text(observation))
            reply = await chat.generate()
            if len(chat._state.turns) < turn:  # The context is full, so there is no reply.
                return "length"
            match await self._step(environment, thread, reply.final):
                case (observation, reward, terminated, truncated, _):
                    chat.reward(reward)
                case other:
                    raise TypeError(
                        f"step must return (observation, reward, terminated, truncated, info), not {other!r:.100}"
                    )
            if terminated:
                return None
            if truncated:
                break
        return "turns"

    async def _step(self, environment: Any, thread: CallThread, action: str) -> Any:
        try:
            return await _call(thread, partial(environment.step, action))
        except Exception as error:
            if self._on_error is None or isinstance(error, RunError | ServerError | Unavailable):
                raise
            raise AgentCrash(f"step raised {usercode.describe(error):.1000}", None, self._on_error) from error


@cache
def _load(use: str) -> Callable[..., Any]:
    if not isinstance(use, str) or ":" not in use:
        raise ValueError(f"env must name a class or function, as in game.py:Game or package.module:make, not {use!r}")
    factory: Callable[..., Any] = usercode.resolve(use, {})
    return factory


async def _call(thread: CallThread, function: Callable[[], Any]) -> Any:
    result = await thread.call(function)
    return await result if inspect.isawaitable(result) else result


@contextlib.asynccontextmanager
async def _undisturbed_random_numbers(kind: str) -> AsyncIterator[None]:
    """Let environments be made and reset one at a time, unless their kind has shown that it does not need that.

    Many environments seed and draw the global random numbers there, so they would disturb each other.
    """
    if kind not in _INDEPENDENT:
        lock = _SET_UP_LOCKS.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        with timeout_paused():
            await lock.acquire()
        try:
            if kind not in _INDEPENDENT:
                random.random(), np.random.random()  # Otherwise a repeated seed would lead back to the same state.
                before = _global_random_state()
                yield
                if _global_random_state() == before:
                    _INDEPENDENT.add(kind)
                return
        finally:
            lock.release()
    yield


def _global_random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])


def _as_text(observation: Any) -> str:
    if isinstance(observation, str):
        return observation
    return to_json(
        observation, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
    ).decode()
