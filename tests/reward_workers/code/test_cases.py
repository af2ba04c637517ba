"""Tests that are pairs of an input and an output: on standard input, and as calls of a function."""

import json

import pytest

from reward_workers.builtins.code.comparison import first_difference
from reward_workers.builtins.code.reward import Code
from rewardstream import Sample

SUMS = {"inputs": ["2 2\n", "2 3\n", "0 0"], "outputs": ["4\n", "5\n", "0"]}
CALLS = {"fn_name": "add", "inputs": [[2, 2], [2, 3], [0, 0]], "outputs": [4, 5, 0]}


@pytest.mark.parametrize(
    "program",
    [
        "import sys\nif __name__ == '__main__': print(sum(map(int, sys.stdin.buffer.read().split()))); exit()",
        "import os\nos.write(1, b'%d' % sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "out = open(1, 'w')\nout.write(str(sum(map(int, open('/dev/stdin').read().split()))))",
        "import threading, time\nthreading.Thread(target=lambda: time.sleep(0.02) or print(sum(map(int, input().split())))).start()",  # noqa: E501
        "import atexit, sys\nprint('debug', file=sys.stderr)\natexit.register(print, sum(map(int, input().split())))",
        "def deep(n): return n and deep(n - 1)\nprint(deep(20000) + reduce(add, map(int, input().split())))",
    ],
)
def test_a_program_runs_as_a_script_does(code, program):
    assert code(program, SUMS) == (1, "passed")


def test_a_wrong_answer_names_its_test_and_earns_its_share(code):
    program = "a, b = map(int, input().split())\nprint(a * b)"
    reason = """wrong: word 1 of its output is '6', and should be '5'. In test 2 of 3, whose input is "2 3\\n\""""
    assert code(program, json.dumps(SUMS)) == (0, reason)
    assert code(program, SUMS, partial=True) == (2 / 3, reason)
    reason = "wrong: it returned 6, not 5. In test 2 of 3, whose input is [2, 3]"
    assert code("def add(a, b): return a * b", CALLS, partial=True) == (2 / 3, reason)


def test_right_output_before_a_crash_is_no_pass(code):
    assert code("print(sum(map(int, input().split())))\nexit(1)", SUMS)[0] == 0


@pytest.mark.parametrize("fault", ["while True: pass", "import os; os.kill(0, 9)"])
def test_one_test_that_hangs_or_breaks_the_sandbox_costs_only_that_test(code, fault):
    solution = f"def add(a, b):\n    if b == 3:\n        {fault}\n    return a + b"
    assert code(solution, CALLS, partial=True, seconds=1.5)[0] == 2 / 3


def test_all_tests_together_end_before_the_reward_times_out(code):
    result = Code(reward_timeout=1, partial=True)(Sample(response="while True: pass", ground_truth=SUMS))
    assert result["score"] == 0 and result["reason"].startswith("time: the tests together took more than 80%")


@pytest.mark.parametrize(
    ("look", "leave"),
    [
        ("hasattr(math, 'seen')", "math.seen = 1"),
        ("os.path.exists('seen')", "open('seen', 'w')"),
        ("os.path.exists('/dev/shm/seen')", "open('/dev/shm/seen', 'w')"),
        (
            "any('sleep' in open(p).read() for p in glob.glob('/proc/*/comm'))",
            "subprocess.Popen(['sleep', '9'], start_new_session=True); time.sleep(0.1)",
        ),
        ("ctypes.CDLL(None).shmget(7, 9, 0) >= 0", "ctypes.CDLL(None).shmget(7, 9, 0o1600)"),
    ],
)
def test_no_state_is_carried_from_one_test_to_the_next(code, look, leave):
    program = f"import ctypes, glob, math, os, subprocess, time\nprint({look})\n{leave}\nprint({look})"
    assert code(program, {"inputs": ["", ""], "outputs": ["False True"] * 2}) == (1, "passed")


def test_inputs_and_outputs_may_be_larger_than_the_limit_on_output(code):
    text = "1234567 " * 400_000
    assert code("print(input())", {"inputs": [text], "outputs": [text]}) == (1, "passed")
    assert code("while True: print('1' * 999)", SUMS)[1].startswith("output")


@pytest.mark.parametrize(
    ("printed", "expected", "is_same"),
    [
        ("1  2\r\n3\n\n", "1 2 3", True),
        ("0.3333333", "0.333333333", True),
        ("1e9", "1000000001.0", True),
        ("2 0.5", "2.000 0.5", True),
        ("2.000 0.5", "2 0.5", True),
        ("0.3333", "0.333333333", False),
        ("1000000000 0.5", "1000000001 0.5", False),
        ("5.0", "5", False),
        ("7", "007", False),
        ("nan", "0.5", False),
        ("yes", "YES", False),
        ("1 2", "1", False),
        ("", "1", False),
    ],
)
def test_outputs_are_compared_word_by_word(printed, expected, is_same):
    assert (not first_difference(printed.encode(), expected, 1e-6, "." in expected)) == is_same


@pytest.mark.parametrize(
    ("result", "expected", "score"),
    [
        ("((1, 2), {3: (n for n in [4])})", [[1, 2], {"3": [4]}], 1),
        ("[0.1 + 0.2, 2]", [0.3, 2.0], 1),
        ("10**18", 10**18 + 1, 0),
        ("'1'", 1, 0),
        ("[1, 2]", [1, 2, 3], 0),
        ("1", [1, 2], 0),
    ],
)
def test_a_result_is_compared_as_json(code, result, expected, score):
    solution = f"class Solution:\n    def f(self):\n        print('debug')\n        return {result}"
    assert code(solution, {"fn_name": "f", "inputs": [[]], "outputs": [expected]})[0] == score


def test_the_tolerance_can_be_set(code):
    tests = {"inputs": [""], "outputs": ["0.5"]}
    assert (code("print(0.501)", tests)[0], code("print(0.501)", tests, tolerance=0.01)[0]) == (0, 1)


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ({"inputs": [], "outputs": []}, "check nothing"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs, but 0 outputs"),
        ({"fn_name": "f", "inputs": [1], "outputs": [1]}, "list of arguments"),
        ({"fn_name": 3, "inputs": [[1]], "outputs": [1]}, "name must be text"),
        ('{"inputs": ["1"], "outp', "not valid JSON"),
    ],
)
def test_broken_cases_are_a_failure(code, tests, cause):
    with pytest.raises(ValueError, match=cause):
        code("print(1)", tests)
