"""The HTTP API, on one server with workers of its own."""

import gzip
import itertools
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.files import parse_jsonl, write_code, write_jsonl
from tests.support.parts import program
from tests.support.processes import Commands, wait_for
from tests.support.serving import ScoringServer, answer_on, write_config

TOKENS = {"red": "red-7c1f09a2b6d4e8f3", "blue": "blue-old-5e2d8a1c,blue-new-93b7f4e0"}
MAX_SAMPLES = 40
REWARDS = {
    "act": {"use": "rewards.py:act", "weight": 2},
    "gated": "rewards.py:gated",
    "rank": {"use": "rewards.py:rank", "scope": "group", "pool": "groups"},
    "size": {"use": "rewards.py:size", "pool": "trial"},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    scoring = {"workers": 1, "pools": {"groups": {"workers": 1}, "trial": {"shadow": True}}}
    write_config(folder, rewards=REWARDS, scoring=scoring, serve={"max_samples": MAX_SAMPLES})
    with Commands(folder) as commands:
        yield commands


@pytest.fixture(scope="module")
def server(service):
    variables = {f"REWARDSTREAM_SERVE__TOKENS__{team.upper()}": token for team, token in TOKENS.items()}
    return ScoringServer(service, "service.yaml", token=TOKENS["red"], env=variables)


def rows(*responses, **columns):
    return [{"response": response, **columns} for response in responses]


@pytest.mark.slow
def test_the_answers_are_the_lines_that_score_writes(server, service):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "len(sample.messages)"}]
    given = [
        *rows("3", "1", "2", prompt="a group"),
        *rows("5", "4", prompt="another"),
        {"ID": "a1", "Response": "sample.ground_truth + sample.extra['n']", "Ground Truth": 4, "n": 1},
        {"id": float("nan"), "messages": chat},
        {"response": "{'score': len(sample.prompt), 'seen': sample.prompt}", "prompt": "é\ud83d"},
        {"response": "sample.token_count", "token_count": "7"},
        {"archive_format": 1, "group": "x", "prompt": "p", "response": "sample.step", "step": 3},
        {"archive_format": 1, "group": "y", "prompt": "p", "response": "sample.step", "step": 4},
        *rows("1 / 0", "None", "float('nan')"),
    ]
    file = write_jsonl(service.folder / "rows.jsonl", given)
    written = parse_jsonl(service.run("score", file, "--config", "service.yaml", status=3).stdout)
    assert server.scores(given) == written
    assert [line["rewards"]["rank"] for line in written[:5]] == [2, 0, 1, 1, 0]
    assert [line["status"] for line in written[-3:]] == ["failed", "scored", "failed"]


def test_curl_needs_only_the_token_and_the_body(server):
    body = '{"samples": [{"id": "a", "response": "1.5"}, {"response": "1 / 0"}]}'
    command = [program("curl"), "-s", "--noproxy", "*", "--oauth2-bearer", server.token, "-d", body]
    good, bad = json.loads(subprocess.check_output([*command, f"{server.url}/v1/score"]))["scores"]
    values = {"act": 1.5, "gated": 1, "rank": 0}
    assert good == {"id": "a", "status": "scored", "reward": 4, "rewards": values, "metrics": {}, "error": None}
    assert (bad["id"], bad["status"], bad["reward"]) == (1, "failed", None)
    assert bad["error"].startswith("act: ZeroDivisionError")


BODY = '{\r\n "samples" : [ {"response": "len(\'é\')"} ] ,\r\n "rewards": null }\r\n'.encode()


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"\xef\xbb\xbf" + BODY, {}),
        (gzip.compress(BODY), {"Content-Encoding": "gzip"}),
        ([BODY[:9], BODY[9:]], {}),
        (BODY + b" " * 2**21, {}),
    ],
    ids=["bom", "gzip", "chunked", "large"],
)
def test_a_body_may_be_saved_or_sent_in_any_usual_way(server, body, headers):
    assert server.ask(body, headers=headers).json["scores"][0]["rewards"]["act"] == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"answer": "4"}', "no column 'response'"),
        ('"4"', "expected an object"),
        ('{"response": ["4"]}', "'response' must be text"),
        ('{"response": "4", "token_count": "many"}', "'token_count' must be a whole number"),
        ('{"messages": [{"content": "4"}]}', "message 1 of 'messages'"),
        ('{"response": "4", "response": "5"}', "'response' is repeated"),
        ('{"response": 4 5}', "not valid JSON"),
        ('{"response": "4", "x": ' + "[" * 5000 + "]" * 5000 + "}", "nested deeper"),
        ('{"response": "' + "x" * 2**24 + '"}', "larger than the limit"),
        ('{"archive_format": 2, "large": {"file": "1-large.zst"}}', "in a file of its run"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_with_its_cause_and_nothing_is_scored(server, tmp_path, row, cause):
    first = json.dumps({"response": "1", "gate": str(tmp_path / "gate")})
    answer = server.ask(f'{{"samples": [{first}, {row}]}}'.encode())
    assert (answer.status, answer.json["row"]) == (400, 1)
    assert answer.json["error"].startswith("samples[1]") and cause in answer.json["error"]
    server.scores(rows("1"))
    assert not (tmp_path / "gate").exists()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "must be a JSON object"),
        (b'[{"response": "4"}]', "must be a JSON object"),
        (b"{}", "needs `samples`"),
        (b'{"samples": {"response": "4"}}', "must be a list of rows"),
        (b'{"samples": [], "reward": ["act"]}', "unknown key 'reward'"),
        (b'{"samples": [], "samples": []}', "'samples' is repeated"),
        (b'{"samples": []', "line 1, column 15: not valid JSON"),
        (b'{"samples": []} {}', "line 1, column 17: not valid JSON"),
        (b"{samples: []}", "a key in double quotes"),
        (b'{"samples": [{"response": "\xe9"}]}', "not UTF-8"),
        (b'{"samples": [], "rewards": []}', "at least one of 'act', 'gated', 'rank'"),
        (b'{"samples": [], "rewards": "act"}', "must be a list"),
        (b'{"samples": [], "rewards": ["size"]}', "no reward 'size'"),
        (b'{"samples": [], "rewards": ["rewards.py:size"]}', "no reward 'rewards.py:size'"),
        (b'{"samples": [], "rewards": [{"use": "math"}]}', "no reward {'use': 'math'}"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(server, body, cause):
    answer = server.ask(body)
    assert answer.status == 400 and cause in answer.json["error"]


def test_a_wrong_encoding_path_or_method_gets_an_error_in_json(server):
    assert "Content-Encoding" in server.ask(BODY, headers={"Content-Encoding": "gzip"}).json["error"]
    answers = [server.ask(BODY, path="/score"), server.ask()]
    assert [(answer.status, "POST /v1/score" in answer.json["error"]) for answer in answers] == [(404, 1), (405, 1)]


def test_only_the_chosen_rewards_run(server, tmp_path):
    given = rows("7", "5", prompt="q", gate=str(tmp_path / "gate"))

    def outcomes(*names):
        return [(score["reward"], score["rewards"]) for score in server.scores(given, rewards=names)]

    assert outcomes("act") == [(14, {"act": 7}), (10, {"act": 5})]
    assert outcomes("rank", "rank") == [(1, {"rank": 1}), (0, {"rank": 0})]
    assert outcomes("rank", "act") == [(15, {"act": 7, "rank": 1}), (10, {"act": 5, "rank": 0})]
    assert not (tmp_path / "gate").exists()


def test_a_team_with_too_much_at_once_is_told_to_wait_and_other_teams_are_not(server, tmp_path):
    refused = server.metric("requests_total", team="red", code="429")
    held = server.send({"samples": rows(*"1" * (MAX_SAMPLES - 1), gate=str(tmp_path / "gate"))})
    wait_for(lambda: server.metric("open_samples", team="red") == MAX_SAMPLES - 1)
    answer = server.ask({"samples": rows("1", "2")})
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
    assert f"39 samples in open requests, and the limit is {MAX_SAMPLES}" in answer.json["error"]
    other = server.send({"samples": rows("1", "2")}, token="blue-new-93b7f4e0")
    (tmp_path / "gate.open").touch()
    assert [len(answer_on(connection).json["scores"]) for connection in (other, held)] == [2, MAX_SAMPLES - 1]
    assert len(server.scores(rows(*"1" * MAX_SAMPLES))) == MAX_SAMPLES
    assert server.metric("requests_total", team="red", code="429") == refused + 1


def test_a_request_that_can_never_fit_is_refused_before_it_is_read_to_its_end(server):
    too_many = server.ask(b'{"samples": [' + b'{"response": "1"},' * (MAX_SAMPLES + 1) + b"broken")
    too_large = server.ask(b"{", headers={"Content-Length": str(2**28 + 1)})
    assert (too_many.status, too_large.status) == (413, 413)
    assert f"{MAX_SAMPLES} samples" in too_many.json["error"] and "268,435,456 bytes" in too_large.json["error"]


def test_each_token_counts_for_its_team(server):
    def counts():
        return [server.metric("samples_total", team="blue", status=status) for status in ("scored", "failed")]

    scored, failed = counts()
    for token in TOKENS["blue"].split(","):
        server.scores(rows("1", "2", "1 / 0"), token=token)
    assert counts() == [scored + 4, failed + 2]
    for token in ("", "red", TOKENS["red"][:-1], TOKENS["blue"], "é"):
        answer = server.ask({"samples": []}, token=token)
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "Teams with a token: blue, red." in server.log
    assert server.ask(path="/health", token="").json == {"status": "ok", "workers": {"default": 1, "groups": 1}}


def test_no_token_reaches_the_log_the_metrics_or_a_reward(server):
    token = TOKENS["red"]
    for line in (f"Authorization: Bearer {token}{'x' * 9000}", f"Authorization Bearer {token}"):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"POST /v1/score HTTP/1.1\r\n{line}\r\n\r\n".encode())
            assert b" 400 " in connection.recv(100)
    assert server.ask({"samples": []}, token=token + "x").status == 401
    assert server.ask(path=f"/{token}").status == 404
    children = psutil.Process(server.process.pid).children(recursive=True)
    texts = [server.log, *(server.ask(path=path).text for path in ("/metrics", "/openapi.json"))]
    assert any("reward-worker" in child.cmdline() for child in children)
    assert token not in str([*texts, *((child.cmdline(), child.environ()) for child in children)])


HOOKS = """
    import itertools, json, schemathesis

    tokens = itertools.cycle(TOKENS)

    @schemathesis.auth(refresh_interval=None)
    class TeamsTakeTurns:
        def get(self, case, context):
            return next(tokens)

        def set(self, case, token, context):
            case.headers["Authorization"] = f"Bearer {token}"

    @schemathesis.check
    def each_row_gets_the_chosen_rewards(context, response, case):
        if case.path == "/v1/score" and response.status_code == 200:
            asked, scores = json.loads(response.request.body), response.json()["scores"]
            chosen = set(asked.get("rewards") or NAMES)
            assert [set(score["rewards"]) for score in scores] == [chosen] * len(asked["samples"])
            with open("choices", "a") as file:
                file.write(f"{sorted(chosen)}\\n" * bool(scores))
"""


@pytest.mark.slow
def test_generated_requests_of_two_teams_get_the_answers_that_the_description_promises(commands, tmp_path):
    rank = {"use": "rewards.py:rank", "scope": "group", "pool": "groups"}
    rewards = {"size": "rewards.py:size", "exact": "exact", "rank": rank}
    scoring = {"workers": 1, "pools": {"groups": {"workers": 1}}}
    serve = {"tokens": TOKENS, "max_samples": MAX_SAMPLES}
    server = ScoringServer(commands, write_config(tmp_path, rewards=rewards, scoring=scoring, serve=serve))
    tokens = ",".join(TOKENS.values()).split(",")
    hooks = write_code(tmp_path / "hooks.py", HOOKS.replace("TOKENS", str(tokens)).replace("NAMES", str([*rewards])))
    options = ["--checks", "all", "--seed", "1", "--max-examples", "60", "--generation-database", "none"]
    options += ["--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all", "--request-timeout", "60"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    variables = os.environ | {"SCHEMATHESIS_HOOKS": hooks.stem}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for team, code in [*itertools.product(TOKENS, ["200", "400"]), ("", "401")]:
        assert server.metric("requests_total", team=team, code=code) > 5
    assert len(set((tmp_path / "choices").read_text().splitlines())) >= 4
    assert "Traceback" not in server.log
