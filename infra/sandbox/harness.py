"""What runs inside the sandbox: a solution, then its tests. It is passed as source, and imports nothing of ours.

It reads its job as JSON from standard input, and reports on the descriptor in the job. Only after the last test
does it report the job's secret, so an early exit or anything that the solution prints is no pass.
"""

import json
import os
import resource
import sys
import traceback
import types


def confine(job: dict[str, int]) -> None:
    if job["user"]:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    limits = {resource.RLIMIT_AS: job["memory"], resource.RLIMIT_FSIZE: job["output"], resource.RLIMIT_CORE: 0}
    if job["processes"]:
        limits[resource.RLIMIT_NPROC] = job["processes"]
    for limit, value in limits.items():
        resource.setrlimit(limit, (value, value))


def is_unittest_success(error: BaseException) -> bool:
    """`unittest.main()` ends by exiting. Any other exit comes before the end of the tests."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    by_unittest = files[-1].endswith("unittest/main.py") and "<solution>" not in files
    return isinstance(error, SystemExit) and not error.code and by_unittest


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    write, leave = os.write, os._exit
    confine(job)
    os.ftruncate(0, 0)  # so that the solution cannot read the job, and as the sign that the sandbox has started
    sys.path += job["packages"]
    module = types.ModuleType("solution")
    sys.modules["solution"] = sys.modules["__main__"] = module
    verdict = job["secret"]
    try:
        module.__name__ = job["name"]
        exec(compile(job["solution"], "<solution>", "exec"), module.__dict__)
        module.__name__ = "__main__"
        exec(compile(job["tests"], "<tests>", "exec"), module.__dict__)
    except MemoryError:
        verdict = "memory: it asked for more than its limit"
    except BaseException as error:
        is_a_programs_exit = job["name"] == "__main__" and isinstance(error, SystemExit) and not error.code
        if not is_a_programs_exit and not is_unittest_success(error):
            kind = "output" if isinstance(error, OSError) and error.errno == 27 else "error"  # EFBIG
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            if isinstance(error, ModuleNotFoundError) and files[-1] == "<tests>" and "<solution>" not in files:
                kind = "tests"
            verdict = f"{kind}: {type(error).__name__}: {error}"[:300].removesuffix(": ")
    write(job["report"], verdict.encode(errors="replace"))
    leave(0)


if __name__ == "__main__":
    main()
