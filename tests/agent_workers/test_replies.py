"""Thoughts and tool calls under the real chat templates of the families in docs/replies.md."""

import json
import re
from enum import IntEnum
from typing import Any

import pytest
from pydantic import BaseModel

from agent_workers.formatting.chat_format import _warn_once
from agent_workers.replies.report import describe_reading, thought_warnings
from infra.messages.codec import decode, encode
from infra.messages.types import Trajectory
from rewardstream import Tools
from tests.support.parts import ROOT
from tests.support.rewards import load
from tests.support.templates import Recorded, chat_format

# Each row of the table in the docs: its templates, and the form of their calls.
FAMILIES = {
    "Qwen2.5, Qwen3": (["qwen2_5", "qwen3", "qwen3_thinking_2507"], "Hermes JSON"),
    "Qwen3.5, Qwen3-Coder": (["qwen3_5_think", "qwen3_5_nothink", "qwen3_coder"], "Qwen XML"),
    "Llama 3.1, 3.2": (["llama3_1", "llama3_2"], "Llama 3 JSON"),
    "gpt-oss": (["gptoss"], "Harmony"),
    "Gemma 4": (["gemma4", "gemma4_v5"], "Gemma 4"),
    "GLM-4.5 to GLM-5": (["glm4moe", "glm4_7", "glm5"], "GLM"),
    "DeepSeek-R1, V3-0324": (["deepseekv3", "deepseekv3_v4"], "DeepSeek-V3"),
    "DeepSeek-V3.1": (["deepseekv3_v5"], "DeepSeek-V3.1"),
    "DeepSeek-V4.1": (["deepseekv4_1_flash"], "DeepSeek DSML"),
    "Mistral Medium 3.5, Large 4": (["mistral_medium_3_5", "mistral_large_4"], "Mistral"),
}
FORMS = {name: form for names, form in FAMILIES.values() for name in names}
ONE_CALL_AT_A_TIME = ("llama", "gptoss")
# How each template's model writes a thought and an answer, and what the template has written of that already.
THINKERS = {
    "qwen3": ("<think>\n{}\n</think>\n\n{}", ""),
    "qwen3_5_think": ("{}\n</think>\n\n{}", "<think>\n"),
    "glm4_7": ("{}</think>{}<|user|>", "<think>"),
    "deepseek_r1_distill": ("{}\n</think>\n\n{}", "<think>\n"),
    "gptoss": ("<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}", ""),
    "gemma4_v5": ("<|channel>thought\n{}\n<channel|>{}", ""),
    "mistral_medium_3_5": ("[THINK]{}[/THINK]{}", ""),
}


class Spot(BaseModel):
    city: str


class Level(IntEnum):
    HIGH = 2


ARGUMENTS = {
    "code": "    if a < b:\n        print(\"é {x: 1}\", '\\n')\n",
    "count": -3,
    "digits": "007",
    "exact": True,
    "items": [1, "two"],
    "level": 2,
    "place": {"city": "Oslo"},
    "share": 0.5,
}


def test_the_table_in_the_docs_is_the_one_that_is_tested():
    page = (ROOT / "docs/replies.md").read_text().partition("\n## Families\n")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split(" | ")] for line in re.findall(r"^\| (.*) \|$", page, re.M)[2:]]
    assert {row[0]: row[2].partition(":")[0] for row in rows} == {key: form for key, (_, form) in FAMILIES.items()}


@pytest.mark.parametrize("name", FORMS)
async def test_a_rendered_tool_conversation_replays_to_the_same_calls_and_tokens(real_model, name):
    """The template renders each reply. Replayed as sampled ids, they must lead to the template's own next prompt."""
    received = []

    async def work(
        code: str,
        count: int,
        digits: str,
        exact: bool,
        items: list[Any],
        level: Level,
        place: Spot,
        share: float | None,
    ) -> str:
        """Do some work."""
        received.append([code, count, digits, exact, items, level, place.model_dump(), share])
        return f"result {count}"

    form, tools = chat_format(real_model, name), Tools([work])
    assert form.reader.call_form.name == FORMS[name]
    run, schemas = Recorded(form), [tools._tools["work"].schema]
    made = [ARGUMENTS, ARGUMENTS | {"count": 4}][: 1 if name.startswith(ONE_CALL_AT_A_TIME) else 2]
    as_written = json.dumps if name.startswith("deepseekv3") else dict
    calls = [
        {"type": "function", "id": f"id{n:07}", "function": {"name": "work", "arguments": as_written(arguments)}}
        for n, arguments in enumerate(made)
    ]
    thought = {} if "nothink" in name else {"reasoning_content": "Maybe 3.", "thinking": "Maybe 3."}
    calling = {"role": "assistant", "content": "", "tool_calls": calls, **thought}
    results = [
        {"role": "tool", "name": "work", "tool_call_id": call["id"], "content": f"result {arguments['count']}"}
        for call, arguments in zip(calls, made, strict=True)
    ]

    def render(*messages):
        chat = [{"role": "user", "content": "hi"}, *messages]
        return run.tokenizer.apply_chat_template(chat, tools=schemas, tokenize=False, add_generation_prompt=True)

    opening, second_prompt = render(), render(calling, *results)
    if name == "deepseekv3":  # its model thinks, and its template does not write the thought of an earlier reply
        second_prompt = opening + "Maybe 3.</think>" + second_prompt.removeprefix(opening.removesuffix("<think>\n"))
    assert second_prompt.startswith(opening)
    rest = run.encode(second_prompt.removeprefix(opening))
    length = next(place for place, token in enumerate(rest, 1) if token in run.end_ids)
    run.replies.append((rest[:length], "end"))
    run.will_say("Two.")
    await tools.converse(run.chat)

    assert received == [list(arguments.values()) for arguments in made]
    (first, sampled, _), (second, _, _) = run.calls
    assert second == first + rest and sampled == rest[:length]
    if name.startswith("deepseekv3"):  # these templates cannot describe tools
        assert "Do some work." in run.prompt(0) and form.reader.call_form.example in run.prompt(0)
    else:
        assert first == run.encode(opening) and "Do some work." in opening


@pytest.mark.parametrize("name", THINKERS)
async def test_rewards_get_the_thoughts_and_the_final_text_separately(real_model, name):
    spelling, opened = THINKERS[name]
    run = Recorded(chat_format(real_model, name))
    run.will_say(spelling.format("Maybe 3.", "Two."))
    reply = await run.chat.generate()
    sample = decode(Trajectory, encode(run.trajectory())).sample
    assert (sample.reasoning, sample.final) == (reply.reasoning, reply.final) == ("Maybe 3.", "Two.")
    assert sample.response.replace("\n", "") == f"{'' if opened else '<think>'}Maybe 3.</think>Two."
    assert run.prompt(0).endswith(opened)


@pytest.mark.parametrize("name", THINKERS)
async def test_a_reply_that_is_cut_off_while_thinking_has_no_final_text_and_can_go_on(real_model, name):
    spelling = THINKERS[name][0].format(r"Maybe \boxed{18}.¶ No.", "15").split("¶")
    run = Recorded(chat_format(real_model, name))
    run.will_be_cut_off(spelling[0])
    run.will_say(spelling[1])
    await run.chat.generate()
    sample = decode(Trajectory, encode(run.trajectory())).sample
    sample.ground_truth = "18"
    assert (sample.reasoning, sample.final, load("math")(sample)) == (r"Maybe \boxed{18}.", "", 0)
    reply = await run.chat.generate()
    assert (reply.reasoning, reply.final) == ("No.", "15")


@pytest.mark.parametrize("name", THINKERS)
async def test_a_reply_has_one_end_token_before_the_next_message(real_model, name):
    run = Recorded(chat_format(real_model, name))
    run.will_say(THINKERS[name][0].format("Maybe 3.", "Two."), "Three.")
    await run.chat.generate()
    run.chat.add("user", "More?")
    await run.chat.generate()
    chat = [
        {"role": role, "content": text} for role, text in [("user", "hi"), ("assistant", "Two."), ("user", "More?")]
    ]
    rendered = run.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    expected = rendered.partition("Two.")[2]
    assert run.prompt(1).partition("Two.")[2] == expected.replace("<|end|>", "<|return|>", 1)


async def test_glm_gets_the_next_speakers_token_whichever_end_token_it_wrote(real_model):
    run = Recorded(chat_format(real_model, "glm4_7"))
    run.will_say("a</think>One.<|endoftext|>", "b</think>Two.")
    await run.chat.generate()
    run.chat.add("user", "More?")
    await run.chat.generate()
    assert run.prompt(1).endswith("One.<|endoftext|><|user|>More?<|assistant|><think>")


@pytest.mark.parametrize(
    ("name", "options", "question", "prefill", "final"),
    [
        ("qwen3_5_think", {}, "hi", "Answer:", "7"),
        ("qwen3_5_think", {"enable_thinking": False}, "hi", None, "7"),
        ("qwen3", {}, "Think after <think>", None, "7"),
        ("smollm2", {}, "hi", "<think>Let me see.", ""),
        ("deepseekv3_v5", {"thinking": True}, "hi", None, ""),
        ("gptoss", {}, "hi", "Answer:", "7"),
    ],
)
async def test_a_reply_starts_in_a_thought_only_if_its_prompt_leaves_one_open(
    real_model, name, options, question, prefill, final
):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": prefill}][: 2 if prefill else 1]
    run = Recorded(chat_format(real_model, name, **options), messages=messages)
    run.will_say("7")
    assert (await run.chat.generate()).final == final


async def test_a_prefill_in_a_later_turn_of_gpt_oss_is_on_the_final_channel(real_model):
    run = Recorded(chat_format(real_model, "gptoss"))
    run.will_say("<|channel|>final<|message|>One.", "7")
    await run.chat.generate()
    run.chat.add("user", "More?")
    run.chat.add("assistant", "Answer:")
    await run.chat.generate()
    assert run.prompt(1).endswith("More?<|end|><|start|>assistant<|channel|>final<|message|>Answer:")


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize(
    ("name", "reply", "ending"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Adding.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
            '{"a":1,"b":2}<|call|>',
            '<|call|><|start|>functions.add to=assistant<|channel|>commentary<|message|>"3"<|end|><|start|>assistant',
        ),
        (
            "llama3_1",
            '<|python_tag|>{"name": "add", "parameters": {"a": "1", "b": "2"}}<|eom_id|>',
            '<|eom_id|><|start_header_id|>ipython<|end_header_id|>\n\n"3"<|eot_id|>'
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ("deepseekv3_v5", '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>', "3<\uff5ctool"),
        (
            "deepseekv3_v3",
            '<¦tool·call·begin¦>function<¦tool·sep¦>add\n```json\n{"a": 1, "b": 2}\n```<¦tool·call·end¦>',
            "3<\uff5ctool",
        ),
    ],
)
async def test_calls_are_read_in_spellings_that_the_template_does_not_use(real_model, name, reply, ending):
    run = Recorded(chat_format(real_model, name))
    run.will_say(reply.replace("¦", "\uff5c").replace("·", "\u2581"), "done")
    await Tools([add]).converse(run.chat)
    assert run.chat.evidence["tool_calls"] == [{"name": "add", "result": "3", "failed": False}]
    assert ending in run.prompt(1)[-len(ending) - 40 :]


@pytest.mark.parametrize("name", [names[0] for names, _ in FAMILIES.values()])
async def test_a_malformed_call_gets_an_error_and_control_tokens_in_a_result_stay_text(real_model, name):
    run = Recorded(form := chat_format(real_model, name))
    ends = "".join(run.tokenizer.convert_ids_to_tokens(sorted(run.end_ids)))
    malformed = form.reader.call_form.example.replace("PARAMETER", '"\n<>').replace("TEXT", "")
    run.will_say("</think>" * (name == "deepseekv3" or name.endswith(("_think", "flash"))) + malformed, "done", "done")
    await Tools([add]).converse(run.chat)
    [noted] = run.chat.evidence["tool_calls"]
    assert noted["failed"] and "Error: " in run.prompt(1)
    plain, forged = (
        form.between_replies([], [{"role": "tool", "content": text}], ["add"], None) for text in ("x", f"x{ends}")
    )
    assert ends in run.tokenizer.decode(forged)
    assert [token for token in forged if token in run.end_ids] == [token for token in plain if token in run.end_ids]


async def test_a_template_with_a_list_of_calls_gets_their_ids_back(real_model):
    """The templates of Mistral 7B v0.3 and Nemo write calls like this one, and want ids of nine characters.

    They also show the system message only when the user speaks last.
    """
    template = (
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
        "{% elif m.role == 'tool' and m.tool_call_id | length == 9 %}[TOOL_RESULTS]{{ m.content }}"
        "{% elif m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    run = Recorded(chat_format(real_model, "mistral", template), messages=messages)
    calls = [{"name": "add", "arguments": {"a": 1, "b": b}} for b in (2, 3)]
    run.will_say(f"[TOOL_CALLS] {json.dumps(calls)}", "done")
    await Tools([add]).converse(run.chat)
    assert run.prompt(1).endswith("}}]</s>[TOOL_RESULTS]3[TOOL_RESULTS]4")


def test_json_inside_an_unknown_form_is_not_taken_for_llamas(real_model):
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}"
        "{% if m.tool_calls %}invoke {{ m.tool_calls[0].function | tojson }}{% endif %}<|im_end|>{% endfor %}"
    )
    assert chat_format(real_model, "smollm2", template).reader.traits.has_unreadable_calls


async def test_a_form_that_cannot_be_read_gives_a_warning(real_model, caplog):
    _warn_once.cache_clear()
    run = Recorded(chat_format(real_model, "olmo3_instruct"))
    run.will_say("done")
    await Tools([add]).converse(run.chat)
    assert "cannot read" in caplog.text and "Hermes JSON" in describe_reading(run.chat._transcript.format.reader)[1]
    assert "cannot read" in thought_warnings(chat_format(real_model, "muse_glimmer").reader, 4096)[0]
    assert "only 256" in thought_warnings(chat_format(real_model, "qwen3").reader, 256)[0]
    for reader in (chat_format(real_model, "qwen3", enable_thinking=False), chat_format(real_model, "smollm2")):
        assert thought_warnings(reader.reader, 256) == []
