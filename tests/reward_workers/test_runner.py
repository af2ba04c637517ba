"""The runner, with users' functions in real child processes."""

import asyncio

import pytest
import uvloop

from infra.errors import InputError, RunError
from infra.messages.values import pack
from infra.settings.schema import RewardSettings
from infra.tasks import race
from reward_workers.functions.spec import RewardSpec
from reward_workers.hosting.connections import ChildConnection
from reward_workers.hosting.process import RewardRequest
from reward_workers.hosting.runner import RewardRunner
from tests.support.files import write_code

FAULTY_REWARDS = """
    import asyncio, ctypes, os, re, signal, sys, time

    def act(sample):
        if sample.response == "fine":
            signal.alarm(5)
            signal.alarm(0)
            return 1.0
        return eval(sample.response)

    async def act_async(sample):
        await asyncio.sleep(3600 if sample.response == "wait" else 0.05)
        return act(sample)

    def act_on_many(completions, **columns):
        return [act(type("Sample", (), {"response": text})) for text in completions]
"""
FAULTS = {
    "1 / 0": "ZeroDivisionError: division by zero",
    "sys.exit(0)": "SystemExit: 0",
    "os._exit(0)": "its process exited with status 0",
    "ctypes.string_at(0)": "its process was killed by signal 11",
    "re.match('(a+)+$', 'a' * 99 + 'b')": "timed out after 0.5 s",
}


async def results_of(use, samples, search=(), **settings):
    reward = RewardSettings(use=use, **settings)
    runner = RewardRunner("reward 'mine'", RewardSpec(use, reward.kwargs, reward.timeout, search=search), reward, print)
    futures = [asyncio.Future() for _ in samples]
    try:
        await runner.start()
        runner.submit(
            [
                RewardRequest([pack([sample, {}])], future.set_result)
                for sample, future in zip(samples, futures, strict=True)
            ]
        )
        await race(runner.serve(), asyncio.gather(*futures))
    finally:
        await runner.close()
    return [future.result()[0] for future in futures]


@pytest.mark.parametrize(
    ("function", "more"), [("act", {}), ("act_on_many", {}), ("act_async", {"wait": "timed out after 0.5 s"})]
)
async def test_a_fault_costs_no_other_sample_its_result(tmp_path, function, more):
    path, faults = write_code(tmp_path / "faulty.py", FAULTY_REWARDS), FAULTS | more
    samples = [{"response": response} for fault in faults for response in (fault, "fine")]
    results = await results_of(f"{path}:{function}", samples, timeout=0.5)
    assert [(result.value, result.error) for result in results[1::2]] == [(1.0, None)] * len(faults)
    for result, cause in zip(results[::2], faults.values(), strict=True):
        assert result.value is None
        assert result.error.startswith(cause)
    assert "faulty.py" in results[0].traceback


@pytest.mark.parametrize("function", ["act", "act_async"])
async def test_time_spent_waiting_for_other_samples_does_not_count(tmp_path, function):
    path = write_code(tmp_path / "faulty.py", FAULTY_REWARDS)
    results = await results_of(f"{path}:{function}", [{"response": "time.sleep(0.3) or 1"}] * 6, timeout=1)
    assert [result.value for result in results] == [1.0] * 6


async def test_async_calls_run_at_once(tmp_path):
    code = "import asyncio\nall_here = asyncio.Barrier(200)\nasync def meet(sample): return await all_here.wait()"
    results = await results_of(f"{write_code(tmp_path / 'r.py', code)}:meet", [{}] * 200)
    assert sorted(result.value for result in results) == list(range(200))


async def test_a_child_that_is_killed_from_outside_fails_nothing(tmp_path):
    once = f"1 if os.path.exists('{tmp_path}/died') else os.mkdir('{tmp_path}/died') or os.kill(os.getpid(), 9)"
    [result] = await results_of(f"{write_code(tmp_path / 'faulty.py', FAULTY_REWARDS)}:act", [{"response": once}])
    assert result.value == 1.0


async def test_a_function_for_verl_runs_unchanged(tmp_path):
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
            return {"score": (solution_str == ground_truth) + bonus, "source": data_source, "info": extra_info}
    """
    sample = {"response": "42", "ground_truth": "42", "data_source": "d", "extra": {"extra_info": {"index": 3}}}
    [result] = await results_of(f"{write_code(tmp_path / 'v.py', code)}:compute_score", [sample], kwargs={"bonus": 2})
    assert (result.value, result.metrics) == (3.0, {"source": "d", "info": {"index": 3}})


@pytest.mark.parametrize("use", ["{}/rewards/code_based.py:score", "rewards.code_based:score"])
@pytest.mark.parametrize("importing", ["from util import ONE", "from .util import ONE"])
async def test_a_reward_in_a_package_loads_by_path_and_by_name(tmp_path, use, importing):
    write_code(tmp_path / "rewards/__init__.py", "")
    write_code(tmp_path / "rewards/util.py", "ONE = 1")
    write_code(tmp_path / "rewards/code_based.py", f"{importing}\ndef score(sample): return ONE")
    [result] = await results_of(use.format(tmp_path), [{}], [] if ".py" in use else [str(tmp_path)])
    assert result.value == 1.0


async def test_a_misspelt_module_gives_the_real_import_error(tmp_path):
    write_code(tmp_path / "rewards/code_based.py", "def score(sample): return 1")
    with pytest.raises(InputError, match=r"ModuleNotFoundError: No module named 'rewards\.code_basd'"):
        await results_of("rewards.code_basd:score", [], [str(tmp_path)])


@pytest.mark.parametrize("name", ["math.py", "infra.py", "my reward.v2.py"])
async def test_a_file_may_have_any_name_and_its_own_trainer_module(tmp_path, name):
    write_code(tmp_path / "trainer.py", "ONE = 1")
    code = "import sys, trainer\ndef score(sample): return trainer.ONE + ('torch' in sys.modules)"
    [result] = await results_of(f"{write_code(tmp_path / name, code)}:score", [{}])
    assert result.value == 1.0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def scores(sample): ...", "has nothing named 'score'. Did you mean 'scores'?"),
        ("\nimport not_installed", "ModuleNotFoundError: No module named 'not_installed' (r.py, line 2)"),
        ("def score(:", "SyntaxError"),
        ("import os; os._exit(3)", "while it loaded, its process exited with status 3"),
        ("def score(*args, **kwargs): return 0", "use functools.wraps"),
        ("score = 1", "is not a function"),
        ("def score(response, truth): ...", "missing a required argument: 'truth'"),
        ("from infra import mine", "rewardstream has a package named 'infra' too"),
    ],
)
async def test_a_reward_that_cannot_be_loaded_says_why(tmp_path, code, message):
    write_code(tmp_path / "infra/__init__.py", "mine = 1")
    with pytest.raises(InputError, match="reward 'mine'") as raised:
        await results_of(f"{write_code(tmp_path / 'r.py', code)}:score", [])
    assert message in str(raised.value)


async def test_a_sync_reward_that_waits_can_have_more_children(tmp_path):
    code = """
        import os, pathlib, time

        def meet(sample):
            here = pathlib.Path(sample.response)
            (here / str(os.getpid())).touch()
            while len(list(here.iterdir())) < 4:
                time.sleep(0.01)
            return os.getpid()
    """
    (tmp_path / "met").mkdir()
    use, samples = f"{write_code(tmp_path / 'r.py', code)}:meet", [{"response": str(tmp_path / "met")}] * 4
    assert len({result.value for result in await results_of(use, samples, processes=4, timeout=10)} - {None}) == 4


@pytest.mark.parametrize("keyword", ["def", "async def"])
async def test_unavailable_is_a_pause_that_outlasts_the_timeout(tmp_path, keyword):
    code = f"""
        import time
        from rewardstream import Unavailable

        calls = []

        {keyword} score(sample):
            calls.append(time.monotonic())
            if len(calls) < 6:
                raise Unavailable(0.2)
            return calls[-1] - calls[0]
    """
    [result] = await results_of(f"{write_code(tmp_path / 'r.py', code)}:score", [{}], timeout=0.5)
    assert result.value >= 1


async def test_a_batch_of_the_wrong_length_fails_and_shifts_no_score(tmp_path):
    code = "def score(completions, **columns): return [len(text) for text in completions if text != 'bad']"
    results = await results_of(
        f"{write_code(tmp_path / 'r.py', code)}:score", [{"response": r} for r in ("a", "bad", "cc")]
    )
    assert [(result.value, result.error) for result in results] == [
        (1, None),
        (None, "returned [], not a list of 1"),
        (2, None),
    ]


@pytest.mark.slow
async def test_one_crash_does_not_make_an_async_reward_run_one_sample_at_a_time(tmp_path):
    code = """
        import asyncio, os

        running = set()

        async def company(sample):
            running.add(id(sample))
            await asyncio.sleep(0.05)
            if sample.response == "crash":
                os._exit(1)
            count = len(running)
            await asyncio.sleep(0.05)
            running.remove(id(sample))
            return count
    """
    crash, *healthy = await results_of(
        f"{write_code(tmp_path / 'r.py', code)}:company", [{"response": "crash"}] + [{}] * 31
    )
    assert crash.error == "its process exited with status 1"
    assert [result.value for result in healthy] == [1, 2, 2, *[4] * 4, *[8] * 8, *[16] * 16]


@pytest.mark.parametrize("call", ["inner(sample)", "asyncio.run(inner(sample))"])
async def test_an_async_function_behind_a_plain_wrapper_works(tmp_path, call):
    code = f"""
        import asyncio, functools

        async def inner(sample):
            return 1

        @functools.wraps(inner)
        def f(sample):
            return {call}
    """
    assert [result.value for result in await results_of(f"{write_code(tmp_path / 'r.py', code)}:f", [{}])] == [1]


async def test_an_alarm_that_one_call_leaves_set_does_not_reach_the_next(tmp_path):
    samples = [{"response": "signal.alarm(1)"}, {"response": "signal.alarm(0)"}]
    assert (await results_of(f"{write_code(tmp_path / 'faulty.py', FAULTY_REWARDS)}:act", samples))[1].value == 0


async def test_the_worker_stops_if_a_new_child_would_run_changed_code(tmp_path):
    with pytest.raises(RunError, match="its code has changed"):
        edit_and_crash = {"response": "print('# edited', file=open(__file__, 'a'), flush=True) or os._exit(1)"}
        await results_of(f"{write_code(tmp_path / 'faulty.py', FAULTY_REWARDS)}:act", [edit_and_crash])


def test_on_uvloop_a_message_to_a_dead_child_is_dropped():
    async def send_twice():
        connection = await ChildConnection.start(None)
        await connection.close()
        for _ in range(2):
            connection.send(["move", True])
            await asyncio.sleep(0.01)
        return await connection.receive()

    assert uvloop.run(send_twice()) == []
