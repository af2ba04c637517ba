"""The text of a sample that a search looks at, and the question that stands for it in a list."""

import json
from typing import Any

from infra.messages.sample import as_chat, text_of
from rewardstream.dashboard.stored.samples import StoredSample

_QUESTION_CHARACTERS = 240


def question_of(sample: StoredSample) -> str:
    """Return the start of the user's last message in the prompt. Earlier messages are often the same in all rows."""
    chat = as_chat(sample.prompt)
    asking = [message for message in chat if message.get("role") == "user"] or chat
    return text_of(asking[-1]).strip()[:_QUESTION_CHARACTERS] if asking else ""


def searched_texts(sample: StoredSample) -> tuple[str, str]:
    """Return what the model has written, in all branches, and then the rest of the sample's text.

    The rest is the other messages, the error, the evidence, the metrics that are text, and the row's other values.
    """
    replies: list[str] = []
    context: list[str] = []
    for message in (message for branch in sample.branches or [sample.messages] for message in branch):
        texts = replies if message.get("role") == "assistant" else context
        if reasoning := message.get("reasoning_content"):
            texts.append(str(reasoning))
        texts.append(text_of(message))
        _add_texts(message.get("tool_calls"), texts)
    notes = [value for value in sample.score.metrics.values() if isinstance(value, str)]
    _add_texts([sample.score.error, sample.ground_truth, sample.extra, sample.evidence, notes], context)
    return "\n".join(replies), "\n".join(context)


def _add_texts(value: Any, texts: list[str]) -> None:
    """Add each text and number in a value. As JSON, quotes and line breaks would be escaped, and could not be found."""
    if isinstance(value, str):
        texts.append(value)
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _add_texts(child, texts)
    elif value is not None:
        texts.append(json.dumps(value))
