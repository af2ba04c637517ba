"""A model behind an OpenAI-compatible endpoint, for users' loops and rewards."""

import re
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pydantic import BaseModel, ValidationError

from infra.errors import ServerError
from infra.messages.sample import Chat, as_chat
from infra.serving.answers import ask

if TYPE_CHECKING:
    from infra.serving.router import Router

M = TypeVar("M", bound=BaseModel)


class ChatModel:
    """The config's `server`. An agent loop or an async reward gets it by having a parameter named `chat_model`.

    Calls keep to the server's limits, spread over its replicas, and wait out an outage. It keeps no conversation.
    """

    def __init__(self, router: "Router") -> None:
        """Only a worker makes one."""
        self._router = router

    @overload
    async def chat(self, messages: str | Chat, schema: None = None, *, attempts: int = 3, **request: Any) -> str: ...

    @overload
    async def chat(self, messages: str | Chat, schema: type[M], *, attempts: int = 3, **request: Any) -> M: ...

    async def chat(
        self, messages: str | Chat, schema: type[M] | None = None, *, attempts: int = 3, **request: Any
    ) -> str | M:
        """The model's reply. `request` has further fields of the request, such as `max_tokens`.

        With a pydantic `schema`, the server is asked for JSON of that form, and again while its reply does not parse.
        A refusal, or a reply without text, is asked for again too.
        Raises ServerError if the server refuses this request, or the attempts are used up.
        """
        body: dict[str, Any] = {"messages": as_chat(messages)}
        if schema is not None:
            name = re.sub(r"[^\w-]", "_", schema.__name__, flags=re.ASCII)[:64]  # all that OpenAI allows
            form = {"name": name, "schema": schema.model_json_schema()}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        for _ in range(max(1, attempts)):
            answer = await ask(self._router, body | request)
            if problem := answer.problem:
                continue
            try:
                return answer.text if schema is None else schema.model_validate_json(answer.text)
            except ValidationError as error:
                problem = answer.fault(error.errors()[0]["msg"])
        raise ServerError(f"unreadable reply: {problem}")
