"""The simulated user. It keeps nothing between calls, so no conversation can learn another's question."""

from typing import Any

from prompts import SIMULATOR, TERMINATE, text_field, transcript
from pydantic import create_model

from rewardstream import ChatModel


class Simulator:
    def __init__(
        self, chat_model: ChatModel, max_characters: int | None = None, request: dict[str, Any] | None = None
    ) -> None:
        """`max_characters` bounds each field of its JSON, for a model that would not stop by itself."""
        text = text_field(max_characters)
        self._schema = create_model("UserTurn", current_answer=text, thought=text, response=text)
        self._model, self._request = chat_model, request or {}

    async def reply(self, task: str, question: str, messages: list[dict[str, Any]]) -> tuple[str, bool]:
        """What the user says, and whether that ends the conversation. Raises ServerError."""
        prompt = SIMULATOR.format(task=task, question=question, conversation=transcript(messages), terminate=TERMINATE)
        response: str = (await self._model.chat(prompt, self._schema, **self._request)).response
        return response.replace(TERMINATE, "").strip(), TERMINATE in response
