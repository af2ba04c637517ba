"""The routes that other programs rely on, with the fields of their answers. Add to these lists, and change nothing."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dashboard import OPENER, Dashboard
from tests.support.files import read_jsonl
from tests.support.parts import ROOT
from tests.support.processes import Commands
from tests.support.scripted_gateway import served
from tests.support.serving import ScoringServer, write_config

STORED = ROOT / "tests/stored/2"
CHAT = {"model": "policy", "messages": [{"role": "user", "content": "a?"}]}

# Each route's request body, or None for a GET, and the fields of its answer.
GATEWAY = {
    "chat/completions": (CHAT, "id object created model choices usage"),
    "responses": ({"model": "policy", "input": "a?"}, "id object created_at model status output usage"),
    "messages": (CHAT | {"max_tokens": 9}, "id type role model content stop_reason stop_sequence usage"),
    "messages/count_tokens": (CHAT, "input_tokens"),
    "models": (None, "object data has_more"),
    "models/org/policy": (None, "id object type"),
}
HTTP_API = {
    "/v1/score": ({"samples": [{"response": "abc"}], "rewards": ["size"]}, "scores"),
    "/health": (None, "status workers"),
    "/openapi.json": (None, "openapi paths"),
}
DASHBOARD = {
    "api/state": ({}, "id since lines steps status"),
    "api/groups": ({"kind": "train", "step": 3}, "groups next"),
    "api/trouble": ({}, "failures shadows"),
}
SCORE_LINE = "id status reward rewards metrics error"
STATUS = "format run step steps phase stages dead outages shortage verdict bottleneck"
STAGE = "name title pool shadow backlog oldest_seconds rate capacity latency_seconds failed workers outdated"

# The labels of each family of Prometheus metrics.
HTTP_METRICS = {"requests": "team code", "samples": "team status", "open_samples": "team", "request_seconds": "team"}
GAUGES = {"up": "run", "step": "run", "dead": "run", "metric": "run key"} | {
    f"stage_{name}": "run stage pool" for name in ("backlog", "rate", "failed", "workers", "outdated")
}
GAUGES_OF_A_LIVE_RUN = ("stage_oldest_seconds", "stage_capacity", "stage_latency_seconds")


def missing(fields, answer):
    return set(fields.split()) - set(answer)


def labels_by_family(text, prefix):
    families = text_string_to_metric_families(text)
    return {
        family.name.removeprefix(prefix): {label for sample in family.samples for label in sample.labels} - {"le"}
        for family in families
    }


async def test_the_gateway_keeps_its_routes():
    async with served() as policy:
        assert policy.gateway.base_url.endswith("/v1")
        for route, (body, fields) in GATEWAY.items():
            async with policy.send(route, "POST" if body else "GET", json=body) as response:
                assert (response.status, missing(fields, await response.json())) == (200, set()), route


def test_the_http_api_keeps_its_routes_and_metrics(commands):
    server = ScoringServer(commands, write_config(commands.folder, rewards={"size": "rewards.py:size"}))
    for path, (body, fields) in HTTP_API.items():
        answer = server.ask(body, path)
        assert (answer.status, missing(fields, answer.json)) == (200, set()), path
    assert not missing(SCORE_LINE, *server.scores([{"response": "abc"}]))
    assert not missing("error", server.ask({"samples": "none"}).json)
    labels = labels_by_family(server.ask(path="/metrics").text, "rewardstream_http_")
    assert {name: labels[name] for name in HTTP_METRICS} == {name: set(t.split()) for name, t in HTTP_METRICS.items()}


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory, redis_server):
    """A dashboard on the run that is stored in version 2, with a Redis on which nothing happens."""
    with Commands(tmp_path_factory.mktemp("dashboard")) as commands:
        yield Dashboard(commands, STORED / "config.yaml", "run=stored", f"redis.url={redis_server.url}").indexed()


def test_the_dashboard_keeps_its_routes_and_gauges(dashboard):
    for route, (parameters, fields) in DASHBOARD.items():
        assert not missing(fields, dashboard.get(route, **parameters)), route
    labels = labels_by_family(OPENER.open(f"{dashboard.url}metrics").read().decode(), "rewardstream_")
    assert {name: labels[name] for name in GAUGES} == {name: set(text.split()) for name, text in GAUGES.items()}
    assert set(GAUGES_OF_A_LIVE_RUN) <= set(labels)


def test_the_status_keeps_its_fields(dashboard):
    for status in (dashboard.get("api/state")["status"], json.loads((STORED / "status.json").read_text())):
        assert not missing(STATUS, status) and [missing(STAGE, stage) for stage in status["stages"]] == [set()] * 5


def test_the_dashboard_shows_all_of_a_stored_run(dashboard):
    def shown(kind):
        return {sample["id"] for sample in dashboard.get("page/samples", kind=kind)["samples"]}

    def stored(*patterns):
        return {line["id"] for each in patterns for path in STORED.glob(f"out/{each}") for line in read_jsonl(path)}

    assert shown("train") == stored("archive/*.jsonl", "failures/*.jsonl") and len(shown("train")) == 24
    assert shown("eval") == stored("evaluations/*.jsonl")
    assert shown("offline") == stored("offline/eval*.jsonl", "baselines/*.jsonl")
    trouble = dashboard.get("api/trouble")
    [failure], [shadow] = trouble["failures"], trouble["shadows"]
    assert (failure["count"], len(shadow["pairs"])) == (4, len(stored("shadow.jsonl")))
    groups = [group for step in (1, 2, 3) for group in dashboard.get("api/groups", kind="train", step=step)["groups"]]
    assert max(len(line["ground_truth"] or "") for group in groups for line in group) == 5000
