"""A script for a library's environment. It calls the library's rewards as their own trainers do, and as we do.

Its argument is a JSON file that maps a name to a case of `test_published_rewards.py`.
"""

import importlib
import json
import os
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from infra.messages.values import pack
from reward_workers.hosting.executor import RewardExecutor


class Sandboxes(BaseHTTPRequestHandler):
    """A stand-in for Piston, open-r1's E2B router and Sandbox Fusion. It runs nothing, and passes code with `a + b`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_right = "a + b" in json.dumps(request)
        if self.path == "/execute":
            answer = {"compile": {"code": 0}, "run": {"code": 0, "stdout": str(int(is_right)), "stderr": ""}}
        elif self.path == "/execute_batch":
            results = ([{"text": str(float("a + b" in code)), "is_main_result": True}] for code in request["scripts"])
            answer = [{"execution": {"results": r, "logs": None, "error": None, "execution_count": 1}} for r in results]
        else:
            answer = {"status": "Success", "run_result": {"status": "Finished", "stdout": "3" if is_right else "0"}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def at_home(case):
    """Return the values of a direct call. `case["call"]` says how the function's own trainer makes the call."""
    module, name = case["use"].split(":")
    function, kwargs, rows = getattr(importlib.import_module(module), name), case["kwargs"], case["rows"]
    texts, truths = [row["response"] for row in rows], [row.get("ground_truth") for row in rows]
    if case["call"] in ("trl", "trl factory"):
        if case["call"] == "trl factory":
            function, kwargs = function(**kwargs), {}
        return function(
            prompts=[[{"role": "user", "content": row["prompt"]}] for row in rows],
            completions=[[{"role": "assistant", "content": text}] for text in texts],
            **{column: [row["extra"][column] for row in rows] for column in rows[0]["extra"]},
            **kwargs,
        )
    if case["call"] == "verl batch":
        return function(data_sources=None, solution_strs=texts, ground_truths=truths, extra_infos=None)
    if case["call"] == "verl":
        results = [
            function(
                data_source=row.get("data_source"),
                solution_str=row["response"],
                ground_truth=row["ground_truth"],
                extra_info=row.get("extra", {}),
                **kwargs,
            )
            for row in rows
        ]
    elif case["call"] == "format":
        results = list(map(function, texts))
    else:  # verl calls a grader by position, and its remote sandbox gets the settings first.
        first = [kwargs[key] for key in case.get("first", ())]
        last = {key: value for key, value in kwargs.items() if key not in case.get("first", ())}
        results = [function(*first, text, truth, **last) for text, truth in zip(texts, truths, strict=True)]
    return [float(r["score"] if isinstance(r, dict) else r[0] if isinstance(r, tuple) else r) for r in results]


def with_us(case):
    """Return the values, or the errors, that a reward process gives."""
    replies = []
    executor = RewardExecutor(replies.append)
    executor.handle("load", {"use": case["use"], "kwargs": case["kwargs"]})
    kind, info = replies.pop()
    assert kind == "loaded", f"{case['use']}: {info}"
    inputs = [pack([row, {}]) for row in case["rows"]]
    for number, call in enumerate([inputs] if info["takes_many"] else [[each] for each in inputs]):
        executor.handle("calls", [time.monotonic(), [(number, call, b"")]])
    return [result.error or result.value for reply in replies for result in reply[-1]]


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Sandboxes)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"127.0.0.1:{server.server_port}"
    cases = json.loads(Path(sys.argv[1]).read_text().replace("SANDBOXES", address))
    with tempfile.TemporaryDirectory() as no_further_tests:
        os.environ.update(PISTON_ENDPOINTS=f"http://{address}", CF_TESTS_FOLDER=no_further_tests)
        home = {name: at_home(case) for name, case in cases.items()}
        ours = {name: with_us(case) for name, case in cases.items()}
    files = {name: sys.modules[case["use"].partition(":")[0]].__file__ for name, case in cases.items()}
    print("\nRESULT", json.dumps({"home": home, "ours": ours, "files": files}))
