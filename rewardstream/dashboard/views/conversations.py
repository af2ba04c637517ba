"""A sample as the page shows it: its conversations, whose messages are divided into thoughts, text and tool calls."""

import json
import re
from collections.abc import Iterator
from typing import Any

from infra.messages.sample import Chat, Sample, as_chat, text_of
from infra.messages.thoughts import split_thoughts
from rewardstream.dashboard.index.snapshot import IndexSnapshot, NotFound, with_ids
from rewardstream.dashboard.stored.samples import CONVERSATION_FIELDS, StoredSample
from rewardstream.dashboard.stored.shadow import read_shadow_score

# This only chooses how text is shown. A call in another form is shown as the text that the model wrote.
_CALL_TAGS = re.compile(r"(</?tool_call>)")
_FIELDS = {"id", "group", "score", "data_source", "ground_truth", "extra", "evidence", "token_count", "reply_lengths"}
_FIELDS |= {"stop_reason", "policy_version", "dropped", "traceback", "warning"}

PLACE_COLUMNS = "batch, kind, step, in_archive, in_failures, prompt_key"


def show_sample(index: IndexSnapshot, sample_id: str, batch: str | None) -> dict[str, Any]:
    """Return one sample with its shadow scores. An id from a run's own steps needs no batch."""
    in_batch = "kind <> 'offline'" if batch is None else "batch = $batch"
    sql = f"SELECT {PLACE_COLUMNS} FROM samples WHERE id = $id AND {in_batch} ORDER BY step DESC LIMIT 1"
    if not (rows := index.rows(sql, {"id": sample_id}, batch=batch)):
        raise NotFound(f"the run has not stored the sample {sample_id}")
    return with_conversations(index, rows)[0]


def with_conversations(index: IndexSnapshot, rows: list[dict[str, Any]], *, whole: bool = True) -> list[dict[str, Any]]:
    """Read the samples of rows that have the `PLACE_COLUMNS`. Unless `whole`, only a large prompt is put back."""
    shown: list[dict[str, Any]] = []
    for row in rows:
        sample = index.sample(row) if whole else index.sample(row, CONVERSATION_FIELDS)
        place = {name: row[name] for name in ("batch", "kind", "step", "prompt_key")}
        shown.append(place | sample.model_dump(include=_FIELDS) | _conversations_of(sample) | {"shadows": {}})
    trained = {sample["id"]: sample for sample in shown if sample["kind"] == "train"}
    condition, ids = with_ids(list(trained))
    for row in index.rows(f"SELECT id, in_shadow FROM shadow WHERE {condition} ORDER BY in_shadow", ids):
        score = read_shadow_score(index.output.shadow, row["in_shadow"])
        trained[row["id"]]["shadows"][score.pool] = score.model_dump()
    return shown


def parts_of(message: dict[str, Any], starts_in_thought: bool = False) -> list[dict[str, str]]:
    """Return a message's parts, each with its `text` and its `kind`: "thought", "text" or "call"."""
    if message.get("role") != "assistant":
        return [{"kind": "text", "text": text_of(message)}]
    reasoning, final, is_cut_off = split_thoughts(text := text_of(message), starts_in_thought)
    if is_cut_off and not starts_in_thought:  # `final` is then empty, but a reader wants the text before the thought.
        final = text.partition("<think>")[0]
    parts = [("thought", str(message.get("reasoning_content") or "")), ("thought", reasoning), *_text_and_calls(final)]
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        parts.append(("call", json.dumps(call.get("function", call) if isinstance(call, dict) else call)))
    return [{"kind": kind, "text": text} for kind, text in parts if text.strip()]


def _text_and_calls(text: str) -> Iterator[tuple[str, str]]:
    """Divide text at its calls. A tag without its partner stays in the text, since it may be why a call has failed."""
    pieces, place = _CALL_TAGS.split(text), 0
    plain: list[str] = []
    while place < len(pieces):
        if pieces[place : place + 3 : 2] == ["<tool_call>", "</tool_call>"]:
            yield from (("text", "".join(plain).strip("\n")), ("call", pieces[place + 1].strip()))
            plain, place = [], place + 3
        else:
            plain.append(pieces[place])
            place += 1
    yield "text", "".join(plain)


def _conversations_of(stored: StoredSample) -> dict[str, Any]:
    """Return the branches, and the values of the turns.

    A message `is_reply` if it is the assistant's, and not wholly from the prompt. It has its `turn` if that is certain.
    """
    sample = Sample(messages=stored.messages, branches=stored.branches) if stored.messages else None
    branches: list[Chat] = sample.branches if sample else []
    shown = [_messages(chat, as_chat(stored.prompt), stored.starts_in_thought) for chat in branches]
    if len(shown) == 1:
        replies = [each for each in shown[0] if each["is_reply"]]
        if len(replies) == len(stored.per_turn or stored.turn_rewards or ()):
            for turn, reply in enumerate(replies):
                reply["turn"] = turn
    return {
        "outcome": stored.outcome,
        "branches": shown,
        "per_turn": stored.per_turn,
        "turn_rewards": stored.turn_rewards,
    }


def _messages(chat: Chat, prompt: Chat, starts_in_thought: bool) -> list[dict[str, Any]]:
    return [
        {
            "role": str(message.get("role")),
            "name": str(message.get("name") or ""),
            "parts": parts_of(message, starts_in_thought and place == len(chat) - 1),
            "is_reply": message.get("role") == "assistant" and [message] != prompt[place : place + 1],
        }
        for place, message in enumerate(chat)
    ]
