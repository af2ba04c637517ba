"""Whatever a model writes, reading it gives calls or problems, after work in proportion to the text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import chat_parsing

from agent_workers.replies import call_forms as forms
from agent_workers.replies import calls
from agent_workers.replies.call_forms import CALL_FORMS, HERMES
from agent_workers.replies.calls import ToolCall, read_calls

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PIECES = [OPEN, CLOSE, "</think>", '{"name": "f"', ', "arguments": ', '{"s": "', "\\u12", "\\ud83d", *'{}[]"\\, \n1ü']
TEXT = st.lists(st.sampled_from([*PIECES, "<think>"]), max_size=4).map("".join) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)
CALLS = st.builds(ToolCall, TEXT, st.dictionaries(st.text(max_size=5), VALUES, max_size=2), st.none())
PROSE = st.text(st.characters(exclude_characters="<"), max_size=10)
EVERY_FORM = pytest.mark.parametrize("form", CALL_FORMS, ids=lambda form: form.name)
TOOLS = [{"function": {"name": "NAME", "parameters": {"properties": {"PARAMETER": {"type": "integer"}}}}}]


def calls_in(text, form=HERMES, tools=TOOLS, **options):
    return read_calls(text, form, tools, limit=100, **options)


def written(call, **style):
    return f"{OPEN}\n{json.dumps({'name': call.name, 'arguments': call.arguments}, **style)}\n{CLOSE}"


def example(form):
    return form.example.replace("VALUE", "7")


@given(st.lists(CALLS, max_size=3), PROSE, st.booleans(), st.sampled_from([None, 2]))
def test_calls_come_back_as_they_were_written(made, prose, ensure_ascii, indent):
    text = prose.join(["", *(written(call, ensure_ascii=ensure_ascii, indent=indent) for call in made), ""])
    assert calls_in(text) == made
    assert calls_in(f"{text}</think>{text}") == made


@EVERY_FORM
def test_each_forms_example_is_read_as_a_call_unless_it_is_inside_a_thought(form):
    [call] = calls_in(text := example(form), form)
    assert call in [ToolCall("NAME", {"PARAMETER": value}) for value in (7, "TEXT")]
    assert calls_in(f"<think>{text}</think>{text}", form) == calls_in(f"{text}</think>{text}", form) == [call]
    assert calls_in(f"<think>{text}", form) == calls_in(text, form, starts_in_thought=True) == []


@EVERY_FORM
def test_a_call_that_is_cut_off_never_runs_with_part_of_a_value(form):
    text = example(form).replace("7", "777")
    value = "TEXT" if "TEXT" in text else "777"
    for length in range(text.index("PARAMETER"), text.index(value) + len(value) + 1):
        [call] = calls_in(text[:length], form)
        assert call.problem, text[:length]


@EVERY_FORM
@settings(max_examples=30)
@given(data=st.data())
def test_any_text_gives_calls_or_problems(form, data):
    text = example(form)
    cuts = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).map(lambda ends: text[min(ends) : max(ends)])
    noise = "".join(data.draw(st.lists(cuts | st.sampled_from([*PIECES, text]), max_size=8)))
    for call in calls_in(noise, form):
        assert (call.name, call.arguments) == ("", {}) if call.problem else json.dumps(call.arguments)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ('"\\ud83d"', "half of a character"),
        ("[" * 70 + "]" * 70, "limit of 64 levels"),
        ("9" * 5000, "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=["surrogate", "deep", "digits", "too deep to decode"],
)
def test_an_argument_that_could_not_be_passed_on_is_a_problem(value, problem):
    [call] = calls_in(f'{OPEN}{{"name": "f", "arguments": {{"s": {value}}}}}{CLOSE}')
    assert problem in call.problem and len(call.problem) < 300


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (forms.HARMONY, '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}', [{"a": 1}]),
        (forms.HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"a":1}', [{"a": 1}]),
        (forms.HARMONY, '<|channel|>analysis to=functions.f<|channel|>commentary<|message|>{"a":1}', [{"a": 1}]),
        (forms.HARMONY, "Set it to=5 first.", []),
        (forms.LLAMA, '{"name": "f", "parameters": {}}; {"name": "f", "parameters": {"a": 1}}', [{}, {"a": 1}]),
        (forms.LLAMA, 'So: {"type": "function", "name": "f", "parameters": {"a": 1}}\n', [{"a": 1}]),
        (
            forms.LLAMA,
            '{"name": "f", "parameters": {"a": {"name": "g", "parameters": {}}}}',
            [{"a": {"name": "g", "parameters": {}}}],
        ),
        (forms.LLAMA, '{"name": "Ann", "age": 7}', []),
        (forms.QWEN_XML, "<function=f>\n<parameter=a>\n  x\n\n</parameter>\n</function>", [{"a": "  x\n"}]),
        (forms.QWEN_XML, f"{OPEN}<function=f><parameter=a>{CLOSE}</parameter></function>{CLOSE}", [{"a": CLOSE}]),
        (forms.GLM, f"{OPEN}f{CLOSE}", [{}]),
        (forms.GEMMA, '<|tool_call>call:f{a:<|"|>{b:"1"}<|"|>}<tool_call|>', [{"a": '{b:"1"}'}]),
        (forms.MISTRAL, '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": "}</s>"}', [{"a": "}</s>"}]),
        (
            forms.MISTRAL_LIST,
            '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abc123XYZ"}, {"name": "f", "arguments": {"a": 1}}]',
            [{}, {"a": 1}],
        ),
    ],
)
def test_other_spellings_of_a_call_are_read_too(form, text, expected):
    assert calls_in(text, form) == [ToolCall("f", arguments) for arguments in expected]


def test_a_gemma_call_has_a_limit_on_its_strings():
    [call] = calls_in("<|tool_call>call:f{a:[" + '<|"|>b<|"|>,' * 2001 + "1]}<tool_call|>", forms.GEMMA)
    assert "limit of 2000 strings" in call.problem


def test_a_hermes_call_from_a_model_with_another_form_is_told_the_right_form():
    for form in (forms.QWEN_XML, forms.GLM):
        [call] = calls_in(written(ToolCall("f")), form)
        assert call.problem.endswith(form.example)


class CountingPattern:
    """A pattern that adds up how far its searches have gone."""

    def __init__(self, pattern, distances):
        self.pattern, self.distances = pattern, distances

    def search(self, text, start):
        found = self.pattern.search(text, start)
        self.distances.append((found.end() if found else len(text)) - start)
        return found

    def finditer(self, text, start):
        while found := self.search(text, start):
            yield found
            start = max(found.end(), start + 1)


@EVERY_FORM
@pytest.mark.parametrize("ending", ["", "</think>", "<think>"])
def test_the_text_that_is_searched_and_parsed_grows_in_proportion_to_the_reply(monkeypatch, form, ending):
    distances, parse = [], chat_parsing.parse_response
    counting = [CountingPattern(pattern, distances) for pattern in calls._patterns(form)]
    monkeypatch.setattr(calls, "_patterns", lambda _: counting)
    monkeypatch.setattr(
        chat_parsing, "parse_response", lambda t, *a, **k: distances.append(len(t)) or parse(t, *a, **k)
    )
    for length in range(11, len(form.example), 7):
        distances.clear()
        read_calls(text := example(form)[:length] * 200 + ending, form, limit=9)
        assert 0 < sum(distances) < 4 * len(text)


def test_reading_stops_at_the_limit(monkeypatch):
    distances = []
    counting = [CountingPattern(pattern, distances) for pattern in calls._patterns(HERMES)]
    monkeypatch.setattr(calls, "_patterns", lambda _: counting)
    assert len(read_calls(OPEN * (2**24 // len(OPEN)), HERMES, limit=9)) == 9
    assert sum(distances) < 1000
