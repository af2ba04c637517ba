"""The status and the body of an error, in OpenAI's shape and in Anthropic's.

Agents and LiteLLM recognise a full context by the code and the wording of the providers' own errors, and then compact
their history. So that wording must not change.
"""

from typing import Any, NamedTuple

from agent_workers.gateway.types import ContextFull, GatewayError, Problem


class _ErrorForm(NamedTuple):
    """How each API reports one kind of problem."""

    status: int
    openai_code: str | None
    anthropic_type: str


_FORMS = {
    Problem.INVALID_REQUEST: _ErrorForm(400, None, "invalid_request_error"),
    Problem.CONTEXT_FULL: _ErrorForm(400, "context_length_exceeded", "invalid_request_error"),
    Problem.WRONG_KEY: _ErrorForm(401, "invalid_api_key", "authentication_error"),
    Problem.NOT_FOUND: _ErrorForm(404, None, "not_found_error"),
    Problem.UNKNOWN_MODEL: _ErrorForm(404, "model_not_found", "not_found_error"),
    Problem.TOO_LARGE: _ErrorForm(413, "request_too_large", "request_too_large"),
    Problem.SERVER_ERROR: _ErrorForm(500, "server_error", "api_error"),
}


def status_of_error(error: GatewayError) -> int:
    return _FORMS[error.problem].status


def chat_completions_error(error: GatewayError) -> dict[str, Any]:
    message, param = str(error), error.param
    if isinstance(error, ContextFull):
        param = "messages"
        message = (
            f"This model's maximum context length is {error.context} tokens. However, your messages resulted in "
            f"{error.prompt_tokens} tokens. Please reduce the length of the messages."
        )
    kind = "server_error" if error.problem is Problem.SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": _FORMS[error.problem].openai_code}}


def responses_error(error: GatewayError) -> dict[str, Any]:
    """Return the error of Chat Completions. A full context has both APIs' wordings, since clients look for either."""
    details = chat_completions_error(error)["error"]
    if isinstance(error, ContextFull):
        message = f"Your input exceeds the context window of this model. {details['message']}"
        details |= {"message": message, "param": "input"}
    return {"error": details}


def messages_error(error: GatewayError) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, ContextFull):
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context} maximum"
    return {"type": "error", "error": {"type": _FORMS[error.problem].anthropic_type, "message": message}}
