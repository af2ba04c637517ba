"""Whatever a model writes, the parser returns calls or problems, after work in proportion to the text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_workers.tools import calls
from agent_workers.tools.calls import CLOSE, OPEN, Call, calls_in

PIECES = [OPEN, CLOSE, "</think>", '{"name": "f"', ', "arguments": ', '{"s": "', "\\u12", "\\ud83d", *'{}[]"\\, \n1ü']
NOISE = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)
TEXT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)
CALLS = st.builds(Call, TEXT, st.dictionaries(st.text(max_size=5), VALUES, max_size=2), st.none())
PROSE = st.text(st.characters(exclude_characters="<"), max_size=10)


def written(call, **style):
    return f"{OPEN}\n{json.dumps({'name': call.name, 'arguments': call.arguments}, **style)}\n{CLOSE}"


@given(st.lists(CALLS, max_size=3), PROSE, st.booleans(), st.sampled_from([None, 2]))
def test_calls_come_back_as_they_were_written(made, prose, ensure_ascii, indent):
    text = prose.join(["", *(written(call, ensure_ascii=ensure_ascii, indent=indent) for call in made), ""])
    assert calls_in(text) == made
    assert calls_in(f"{text}</think>{text}") == made


@settings(max_examples=150)
@given(NOISE)
def test_any_text_gives_calls_or_problems_as_if_it_were_decoded_whole(noise):
    found = calls_in(text := OPEN + noise)
    assert len(found) <= text.count(OPEN)
    assert all(not call.problem or (call.name, call.arguments) == ("", {}) for call in found)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_json_at", lambda text, start: json.JSONDecoder().raw_decode(text[start:]))
        assert found == calls_in(text)


@given(st.text(max_size=10), st.data())
def test_a_call_that_is_cut_off_is_never_run(value, data):
    text = written(Call("f", {"s": value}))
    [call] = calls_in(text[: data.draw(st.integers(len(OPEN), text.rindex("}")))])
    assert "not valid JSON" in call.problem


@pytest.mark.parametrize(
    ("value", "problem"),
    [('"\\ud83d"', "half of a character"), ("[" * 70 + "]" * 70, "limit of 64 levels"), ("9" * 5000, "not valid JSON")],
    ids=["surrogate", "deep", "digits"],
)
def test_an_argument_that_could_not_be_passed_on_is_a_problem(value, problem):
    [call] = calls_in(f'{OPEN}{{"name": "f", "arguments": {{"s": {value}}}}}{CLOSE}')
    assert problem in call.problem


@pytest.mark.parametrize("start", ["", f'{OPEN}"'])
@pytest.mark.parametrize("piece", [OPEN, f'{OPEN}"', f'{OPEN}["', f'{OPEN}\\"', f'{OPEN}",["', written(Call("f"))])
def test_the_text_that_is_decoded_grows_in_proportion_to_the_reply(monkeypatch, start, piece):
    lengths, decode = [], calls._DECODER.raw_decode
    monkeypatch.setattr(calls._DECODER, "raw_decode", lambda part: lengths.append(len(part)) or decode(part))
    calls_in(text := start + piece * 1000)
    assert 0 < sum(lengths) < 12 * len(text)
