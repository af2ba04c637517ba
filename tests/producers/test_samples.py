import pytest

from infra.errors import InputError
from producers.samples import read_samples
from tests.support.files import write_jsonl

USER = {"role": "user", "content": "2+2?"}


def test_ids_keep_their_type_and_default_to_the_index(tmp_path):
    rows = [{"id": "007", "response": "a"}, {"id": 0, "response": 4}, {"response": "", "label": True}]
    read = [(i, s.response, s.extra) for i, s in read_samples(write_jsonl(tmp_path / "s.jsonl", rows))]
    assert read == [("007", "a", {}), (0, "4", {}), (2, "", {"label": True})]


def test_the_response_of_a_conversation_is_the_last_text_of_the_assistant(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    messages = [USER, call, {"role": "tool", "content": "4"}, {"role": "assistant", "content": "It is 4."}, USER]
    [(_, sample)] = read_samples(write_jsonl(tmp_path / "s.jsonl", [{"messages": messages}]))
    assert (sample.prompt, sample.response, sample.messages) == ([USER], "It is 4.", messages)


@pytest.mark.parametrize("asked", [{"prompt": "2+2?"}, {"prompt": [USER]}, {"messages": [USER]}])
def test_messages_end_with_the_response(tmp_path, asked):
    [(_, sample)] = read_samples(write_jsonl(tmp_path / "s.jsonl", [{**asked, "response": "4"}]))
    assert sample.messages == [USER, {"role": "assistant", "content": "4"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"completion": "4"}, "no column 'response'"),
        ({"messages": [USER]}, "no assistant's message"),
        ({"response": ["4"]}, "'response' must be text"),
    ],
)
def test_a_row_with_nothing_to_score_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        list(read_samples(write_jsonl(tmp_path / "s.jsonl", [row])))
