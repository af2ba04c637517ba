"""Users' rewards in each calling style, and managers, through a client."""

import pytest

from rewardstream import Client, InputError, Sample
from tests.support.files import write_code

CODE = """
    import asyncio, os, pathlib
    import numpy as np
    from rewardstream import manager

    def length(sample):
        with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
            calls.write(sample.response + "\\n")
        return {"score": 1 / len(sample.response), "shared": 1}

    def two(sample):
        return None if sample.response == "none" else {"score": 2, "shared": 2, "own": "x"}

    def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, bonus):
        return np.array([(s == t) + bonus + e["k"] for s, t, e in zip(solution_strs, ground_truths, extra_infos)])

    def trl(prompts, completions, solution, log_extra, **kwargs):
        log_extra("seen", [[prompt, completion] for prompt, completion in zip(prompts, completions)])
        return [None if answer is None else float(answer) for answer in solution]

    async def trl_async(completions, **kwargs):
        await asyncio.sleep(0)
        return [len(completion) for completion in completions]

    def rank(samples):
        order = sorted(sample.response for sample in samples)
        return [{"score": order.index(sample.response), "of": len(order), "worker": os.getppid()} for sample in samples]

    @manager("worst")
    def worst(sample, rewards, weights, metrics, floor):
        if sample.response == "crash":
            os._exit(1)
        lowest = min(weights[name] * value for name, value in rewards.items())
        return {"score": max(floor, lowest), "own": metrics["two"]["own"]}
"""


@pytest.fixture
def file(tmp_path):
    return write_code(tmp_path / "mine.py", CODE)


def scores_of(rewards, samples, **options):
    with Client.start(rewards, **options) as client:
        return client.score([Sample(response=s) if isinstance(s, str) else s for s in samples])


def test_a_verl_function_gets_lists(file):
    samples = [Sample(response="42", ground_truth=truth, extra={"k": k}) for truth, k in (("42", 0), ("7", 100))]
    scores = scores_of({"v": {"use": f"{file}:verl_batch", "kwargs": {"bonus": 10}}}, samples, workers=2)
    assert [score.reward for score in scores] == [11, 110]


def test_a_trl_function_gets_text_or_messages_and_every_column(file):
    chat = [{"role": "user", "content": "q"}]
    samples = [
        Sample(prompt="q", response="a", extra={"solution": "3"}),
        Sample(prompt=chat, response="b", extra={"solution": None}),
    ]
    text, messages = scores_of({"t": f"{file}:trl", "a": f"{file}:trl_async"}, samples)
    assert (text.rewards, text.metrics) == ({"t": 3, "a": 1}, {"seen": ["q", "a"]})
    assert (messages.reward, messages.metrics) == (1, {"seen": [chat, [{"role": "assistant", "content": "b"}]]})


@pytest.mark.parametrize("path", [None, ""], ids=["redis", "fakeredis"])
@pytest.mark.slow
def test_a_group_reaches_one_call_whichever_workers_read_its_samples(file, monkeypatch, path):
    if path is not None:
        monkeypatch.setenv("PATH", path)
    samples = [Sample(prompt=f"q{n}", response=letter) for n in range(40) for letter in "cab"[: 1 + n % 3]]
    scores = scores_of({"rank": f"{file}:rank"}, samples, workers=3)
    expected = [[(0, 1)], [(1, 2), (0, 2)], [(2, 3), (0, 3), (1, 3)]]
    assert [(score.reward, score.metrics["of"]) for score in scores] == [
        pair for n in range(40) for pair in expected[n % 3]
    ]


def test_rewards_and_pools_add_up_and_go_by_data_source(file):
    rewards = {
        "length": {"use": f"{file}:length", "weight": 4, "data_sources": "short"},
        "two": {"use": f"{file}:two", "weight": 0.5},
        "elsewhere": {"use": "regex", "kwargs": {"pattern": "a"}, "pool": "rules", "data_sources": ["short", "other"]},
    }
    pairs = [("ab", "short"), ("ab", "other"), ("none", None), ("", "short")]
    scores = scores_of(rewards, [Sample(response=response, data_source=source) for response, source in pairs])
    assert [(score.status, score.reward) for score in scores] == [
        ("scored", 4),
        ("scored", 2),
        ("skipped", None),
        ("failed", None),
    ]
    assert scores[0].rewards == {"length": 0.5, "two": 2, "elsewhere": 1}
    assert scores[0].metrics == {"length/shared": 1, "two/shared": 2, "own": "x"}


def test_dapo_takes_off_a_penalty_that_grows_near_the_limit(file):
    samples = [Sample(token_count=count) for count in (10, 80, 85, 100, 150, None)]
    scores = scores_of(
        {"two": f"{file}:two"}, samples, manager="dapo", manager_kwargs={"max_tokens": 100, "buffer": 20}
    )
    assert [score.reward for score in scores] == [2, 2, 1.75, 1, 1, None]
    assert "no token_count" in scores[-1].error


@pytest.mark.parametrize("name", ["worst", "{}:worst"])
@pytest.mark.slow
def test_a_users_manager_runs_and_fails_like_a_reward(file, name):
    rewards = {"length": {"use": f"{file}:length", "weight": 2}, "two": f"{file}:two"}
    scores = scores_of(
        rewards, ["abcd", "crash", "x" * 100, ""], manager=name.format(file), manager_kwargs={"floor": 0.1}
    )
    assert [score.reward for score in scores] == [0.5, None, 0.1, None]
    assert scores[1].error == "manager: its process exited with status 1"
    assert scores[3].error.startswith("length: ZeroDivisionError")


@pytest.mark.parametrize(
    ("reward", "scoring", "message"),
    [
        ({"use": "two"}, {"manager": "best"}, "manager 'best': it is none of weighted, dapo, worst"),
        ({"use": "two"}, {"manager": "worst"}, "missing a required argument: 'floor'"),
        ({"use": "two"}, {"manager": "dapo", "manager_kwargs": {"bufer": 1}}, "bufer"),
        ({"use": "two", "scope": "group"}, {}, "needs a function that takes several samples"),
        ({"use": "rank", "cache": True}, {}, "cannot be cached"),
        ({"use": "two", "wieght": 1}, {}, "Did you mean rewards.r.weight"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(file, reward, scoring, message):
    with pytest.raises(InputError, match=message):
        Client.start({"r": {**reward, "use": f"{file}:{reward['use']}"}}, **scoring)


@pytest.mark.slow
def test_the_cache_is_bounded_and_knows_the_code_the_arguments_and_the_sample(
    commands, tmp_path, redis_server, run_name
):
    write_code(tmp_path / "helper.py", "FACTOR = 1")
    code = """
        def f(sample, plus):
            from helper import FACTOR

            print(sample.response, file=open("calls", "a"))
            return FACTOR / len(sample.response) + plus
    """
    write_code(tmp_path / "r.py", code)
    write_code(tmp_path / "c.yaml", "rewards: {r: {use: 'r.py:f', cache: true}}\nscoring: {cache_size: 4}")
    cache = f"rs:{{{run_name}}}:cache"

    def session(plus, *batches):
        (tmp_path / "calls").write_text("")
        worker = commands.start(
            "reward-worker",
            "c.yaml",
            f"run={run_name}",
            f"redis.url={redis_server.url}",
            f"rewards.r.kwargs.plus={plus}",
        )
        with Client.connect(redis_server.url, run_name) as client:
            rewards = [score.reward for batch in batches for score in client.score([Sample(response=r) for r in batch])]
        worker.terminate()
        worker.wait()
        return rewards, (tmp_path / "calls").read_text().split("\n")[:-1]

    assert session(0, ["a", ""]) == ([1, None], ["a", ""])
    assert session(0, ["a", "", "bb"]) == ([1, None, 0.5], ["", "bb"])
    assert session(1, ["a"]) == ([2], ["a"])
    write_code(tmp_path / "helper.py", "FACTOR = 10")
    assert session(0, ["a"], ["bb", "cc"])[0] == [10, 5, 5]
    assert redis_server.client.hlen(cache) == redis_server.client.llen(f"{cache}:order") == 4
