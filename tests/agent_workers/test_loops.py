"""Users' agent loops: how they are loaded, the trajectories that they give, and what happens when they fail."""

import asyncio
import re

import pytest

from infra.errors import InputError, RunError
from infra.messages.codec import decode, encode
from infra.messages.types import Progress, Row, Trajectory
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.weights.store import open_weight_store
from infra.weights.tensors import save_weights
from producers.producer import Producer
from tests.support.agents import SAMPLE_META, Script, add_prompt, published, rollouts, serve
from tests.support.endpoint import Endpoint, says
from tests.support.files import write_code, write_jsonl, write_project
from tests.support.models import make_model
from tests.support.processes import eventually
from tests.support.rewards import load
from trainer.lease import TrainerLease

LOOPS = """
import asyncio, re, sys, time
from rewardstream import Tools, Unavailable

STARTS = []

async def leave():
    sys.exit(3)

async def moody(chat):
    mood = chat.extra["mood"]
    if mood == "silent":
        return
    await chat.generate()
    STARTS.append(mood)
    chat.extra["tests"].append("changed")
    chat.evidence["kept"] = {"object": object(), "large": "x" * 2**24}.get(mood, [mood])
    if mood == "raises":
        1 / 0
    if mood == "exits":
        sys.exit(0)
    if mood == "exits in a task":
        await asyncio.gather(leave())
    if mood == "names no tool":
        Tools(["calculater"])
    if mood == "cycle":
        chat.evidence["kept"] += [chat.evidence] * 3
    if mood == "threads":
        await asyncio.gather(*(asyncio.to_thread(time.sleep, 5) for _ in range(40)))
    await asyncio.to_thread(lambda: None)
    if mood == "outage" and STARTS.count(mood) < 3:
        raise Unavailable(0.4)
    if mood == "sleeps":
        time.sleep(1000)
    if mood == "backtracks":
        re.match("(a*)*b", "a" * 100)
    while mood == "spins":
        try:
            pass
        except Exception:
            pass
    while mood == "chatters":
        await chat.fork().generate()
    for _ in range(2 * (mood == "hangs")):
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            pass
    await asyncio.sleep(0.1)
    return "content"

class Counting:
    def __init__(self, turns):
        self.turns, self.seen = turns, []

    async def __call__(self, chat):
        for _ in range(self.turns):
            self.seen.append((await chat.generate()).text)
            chat.add("user", "b")
        chat.evidence["seen"] = len(self.seen)

WAITING = []

async def crowd(chat, size):
    WAITING.append(None)
    place = len(WAITING)
    while len(WAITING) < size:
        await asyncio.sleep(0.05)
    await chat.generate()
    if place == 1:
        await asyncio.sleep(1000)

def blocking(chat):
    pass
"""


@pytest.mark.slow
async def test_a_loop_that_raises_or_hangs_fails_its_own_sample_only(tmp_path, tiny_model):
    errors = {
        "raises": r"ZeroDivisionError: division by zero \(loops.py, line \d+\)",
        "exits": "SystemExit",
        "exits in a task": r"a task raised SystemExit\(3\)",
        "names no tool": "'calculater' is not a built-in",
        "cycle": "nested deeper",
        "threads": "timed out",
        "hangs": "timed out after 0.6 s",
        "sleeps": r"held up all other loops for 0.6 s.* \(loops.py",
        "spins": "held up all other loops",
        "backtracks": "held up all other loops",
        "chatters": "more than 1000 replies",
        "silent": "ended without a reply",
        "object": "type object cannot be sent",
        "large": "larger than the limit of 16 MiB",
    }
    agents = {"moody": {"use": f"{write_code(tmp_path / 'loops.py', LOOPS)}:moody", "timeout": 0.6}}
    rows = [Row(prompt="a", data_source="d", extra={"mood": m, "tests": ["a"]}) for m in ["fine", "outage", *errors]]
    async with rollouts(tiny_model, agents=agents) as runner:
        done = await asyncio.gather(*(runner.run(SAMPLE_META, row, Script(tiny_model, "abc")) for row in rows))
    for row, trajectory in zip(rows, (decode(Trajectory, encode(t)) for t in done), strict=True):
        sample, mood = trajectory.sample, row.extra["mood"]
        assert (sample.data_source, sample.extra) == ("d", {"mood": mood, "tests": ["a"]})
        if mood in errors:
            assert trajectory.status == "failed" and re.search(errors[mood], trajectory.error), trajectory.error
        else:
            assert (sample.response, sample.stop_reason, sample.evidence) == ("abc", "content", {"kept": [mood]})
    assert "1 / 0" in done[2].traceback


async def test_a_malformed_call_runs_no_tool_and_its_rollout_still_gets_a_score(tmp_path, real_model):
    code = """
        def echo(chat, s: str = "") -> str:
            chat.evidence.setdefault("ran", []).append(s)
            return s
    """
    agents = {"t": {"use": "tools", "kwargs": {"tools": [f"{write_code(tmp_path / 'echoing.py', code)}:echo"]}}}
    broken = '<tool_call>{"name": "echo", "arguments": {"x": 1,</tool_call>'
    tagged = '<tool_call>{"name": "echo", "arguments": {"s": "a</tool_call>b"}}</tool_call>'
    policy = Script(real_model, broken, tagged, "done")
    async with rollouts(real_model, agents=agents, rollout={"max_new_tokens": 100}) as runner:
        trajectory = await runner.run(SAMPLE_META, Row(prompt="a", ground_truth="done"), policy)
    assert "Error: the call is not valid JSON" in policy.prompts[1].partition(broken)[2]
    assert trajectory.sample.evidence["ran"] == ["a</tool_call>b"]
    assert (trajectory.status, load("exact")(trajectory.sample)) == ("generated", 1)


async def test_waiting_for_the_policy_does_not_time_a_loop_out_and_an_empty_reply_stays_empty(tiny_model):
    async def slow(request):
        await asyncio.sleep(0.8)
        return await Script(tiny_model, "")(request)

    row = Row(prompt=[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b:"}])
    async with rollouts(tiny_model, agents={"one": {"use": "single_turn", "timeout": 0.2}}) as runner:
        trajectory = decode(Trajectory, encode(await runner.run(SAMPLE_META, row, slow)))
    assert (trajectory.status, trajectory.sample.response) == ("generated", "")


@pytest.mark.parametrize(
    "listing",
    [
        "- name: two\n  _target_: loops.Counting\n  turns: 2\n"
        "- {name: three, _target_: 'loops.py:Counting', turns: 3}\n",
        "\ufefftwo: {use: 'loops.py:Counting', kwargs: {turns: 2}}\r\n\r\n"
        "three: {use: 'loops.py:Counting', kwargs: {turns: 3}}",
    ],
)
async def test_a_row_chooses_its_agent_from_a_file_and_each_conversation_has_its_own_instance(
    tmp_path, tiny_model, listing
):
    write_code(tmp_path / "more/loops.py", LOOPS)
    (tmp_path / "more/agent.yaml").write_text(listing)
    path = write_project(tmp_path, tiny_model, agents="more/agent.yaml", data={"train": "train.jsonl"})
    write_jsonl(
        tmp_path / "train.jsonl", [{"prompt": "a", "Agent Name": n} for n in ("three", "", "single_turn_agent")]
    )
    config = load_config(path, ["rollout.agent=two"])
    async with rollouts(tiny_model, config=config) as runner:
        done = [await runner.run(SAMPLE_META, row, Script(tiny_model, "a")) for row in Producer(config).train[:] * 2]
    assert [trajectory.sample.evidence.get("seen") for trajectory in done] == [3, 2, None] * 2
    with pytest.raises(InputError, match=r"train.jsonl, line 2: the row has no agent_name.*single_turn, two, three"):
        Producer(load_config(path))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"use": "loops.py:blocking"}, "a loop is `async def loop"),
        ({"use": "loops.py:Counting", "kwargs": {"turn": 1}}, "unexpected keyword argument 'turn'"),
        ({"use": "loops.py:modoy"}, "Did you mean 'moody'"),
        ({"use": "user", "kwargs": {"instructions": "a"}}, "it needs a `server`"),
        ({"use": "tools", "kwargs": {"tools": ["calculater"]}}, "'calculater' is not a built-in"),
        ({"use": "tools", "kwargs": {"tools": ["nowhere.py:f"]}}, "there is no file /.*nowhere.py"),
    ],
)
async def test_a_loop_that_cannot_run_is_refused_at_the_start(tmp_path, tiny_model, agent, message):
    write_code(tmp_path / "loops.py", LOOPS)
    with pytest.raises(InputError, match=f"agent 'mine': .*{message}"):
        async with rollouts(
            tiny_model, config=load_config(write_project(tmp_path, tiny_model, agents={"mine": agent}))
        ):
            pass


async def test_hundreds_of_rollouts_run_at_once_and_none_waits_for_its_group(
    redis_server, run_name, tmp_path, tiny_model
):
    write_code(tmp_path / "loops.py", LOOPS)
    agents = {"crowd": {"use": "loops.py:crowd", "kwargs": {"size": 320}}}
    config = load_config(write_project(tmp_path, tiny_model, agents=agents), ["trainer.groups_per_step=80"])
    with open_weight_store(config.output).writing("first") as folder:
        save_weights(dict(make_model().named_parameters()), folder)
    async with Broker(redis_server.url, run_name) as broker, TrainerLease(broker) as lease:
        await broker.create_groups(broker.keys.training_groups(config.pools))
        await lease.publish(Progress(policy_version=0, weights="first"))
        for number in range(80):
            add_prompt(redis_server, broker, number, 0)
        serving = asyncio.create_task(serve(config, broker, asyncio.Event()))
        await eventually(lambda: redis_server.client.xlen(broker.keys.trajectories) == 319)
        assert {trajectory.status for trajectory in published(redis_server, broker)} == {"generated"}
        assert redis_server.pending(broker.keys.prompts, "agents") == 1
        serving.cancel()


async def test_each_conversation_has_a_simulated_user_of_its_own(redis_server, real_model):
    def user(text, _):
        return (400, {}) if "bad" in text else says("Thanks. [[END]]" if "apples twice" in text else f"Not {text}")

    def policy(prompt):
        fruit = re.search(r"about (\w+)", prompt)[1]
        return f"{fruit} twice" if "Not " in prompt else fruit

    rows = [Row(prompt=f"about {name}", extra={"goal": f"secret {name}"}) for name in ("apples", "pears", "bad")]
    with Endpoint(user) as endpoint:
        kwargs = {"instructions": "You want {goal}.", "max_user_turns": 2, "request": {"max_tokens": 9}}
        agents = {"talk": {"use": "user", "kwargs": kwargs, "server": {"model": "m", "urls": [endpoint.url]}}}
        async with rollouts(real_model, redis_server.url, agents=agents) as runner:
            apples, pears, bad = await asyncio.gather(
                *(runner.run(SAMPLE_META, r, Script(real_model, policy)) for r in rows)
            )
            endpoint.answer = lambda *_: (401, {})
            with pytest.raises(RunError, match="answered 401"):
                await runner.run(SAMPLE_META, rows[0], Script(real_model, policy))
    said = [message["content"] for message in apples.sample.messages]
    assert (said, apples.sample.stop_reason) == (
        ["about apples", "apples", "Not apples", "apples twice", "Thanks."],
        "user",
    )
    assert (len(pears.sample.messages), pears.sample.stop_reason) == (6, "turns")
    assert bad.status == "failed" and "answered 400" in bad.error
    for request in endpoint.requests:
        assert len(set(re.findall("apples|pears|bad", str(request)))) == 1 and request["max_tokens"] == 9
        assert "You want secret" in request["messages"][0]["content"]
        roles = [message["role"] for message in request["messages"]]
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]
