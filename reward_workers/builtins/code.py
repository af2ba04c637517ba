"""Whether the response's code passes the tests in the ground truth."""

import re
from typing import Any

from infra.messages.sample import Sample
from infra.sandbox.sandbox import Limits, Sandbox

_BLOCK = re.compile(r"^```[ \t]*(\w*)[^\n`]*\n(.*?)(?:^```|\Z)", re.MULTILINE | re.DOTALL)
_DEFINITION = re.compile(r"^(async def|def|class) ", re.MULTILINE)


class Code:
    def __init__(self, reward_timeout: float, sandbox: bool = True, **limits: Any) -> None:
        if not isinstance(sandbox, bool):
            raise ValueError("sandbox must be true or false")
        # A solution that loops is a wrong answer, so it must be stopped before the reward itself times out.
        limits["seconds"] = min(limits.get("seconds", Limits.seconds), 0.8 * reward_timeout)
        self._sandbox = Sandbox(Limits(**limits), isolate=sandbox)

    def __call__(self, sample: Sample) -> dict[str, Any]:
        tests = sample.ground_truth
        if isinstance(tests, list) and all(isinstance(line, str) for line in tests):
            tests = "\n".join(tests)
        if not isinstance(tests, str) or not tests.strip():
            raise ValueError("the ground truth must be a test program, or a list of its lines")
        compile(tests, "the ground truth", "exec")  # broken tests are a failure, and no fault of the solution
        outcome = self._sandbox.run(code_in(sample.response), tests)
        return {"score": float(outcome.passed), "reason": outcome.reason}


def code_in(response: str) -> str:
    """The last fenced block of Python that defines something, else the last one, else the whole response."""
    blocks: list[str] = [
        code for language, code in _BLOCK.findall(response) if language.lower() in ("", "py", "python", "python3")
    ]
    return [response, *blocks, *filter(_DEFINITION.search, blocks)][-1]
