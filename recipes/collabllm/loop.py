"""CollabLLM's agent loop: one reply that is trained on, and then the conversations that might follow it."""

import asyncio
from typing import Any

from simulator import Simulator

from rewardstream import ChatModel, Conversation, Reply, ServerError

Messages = list[dict[str, Any]]


class CollabLoop:
    def __init__(self, chat_model: ChatModel, futures: int = 3, max_user_turns: int = 2, **simulator: Any) -> None:
        if futures < 1 or max_user_turns < 1:
            raise ValueError("futures and max_user_turns must be at least 1")
        self._simulator, self._futures, self._turns = Simulator(chat_model, **simulator), futures, max_user_turns

    async def __call__(self, chat: Conversation) -> None:
        """Leaves `evidence["futures"]`: for each future that came to an end, the messages after the reply."""
        if (await chat.generate()).stop_reason == "length":
            return
        outcomes = await asyncio.gather(*(self._future(chat.fork()) for _ in range(self._futures)))
        futures = [outcome for outcome in outcomes if not isinstance(outcome, ServerError)]
        if not futures:
            raise ServerError(f"it failed in every future: {outcomes[0]}")
        chat.evidence.update(futures=futures, futures_started=self._futures)

    async def _future(self, chat: Conversation) -> Messages | ServerError:
        """One that a server refuses, or that does not fit the policy's context, is missing."""
        start = len(chat.messages)
        try:
            for _ in range(self._turns):
                words, is_last = await self._simulator.reply(chat.extra["task"], chat.extra["question"], chat.messages)
                if words or not is_last:
                    chat.add("user", words)
                if is_last:
                    break
                if await chat.generate() == Reply("", "length"):
                    raise ServerError("the policy's context is full")
        except ServerError as error:
            return error
        return chat.messages[start:]
