"""The dashboard's routes: those for other programs, the filters of the page's, and bad requests."""

import gzip
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dashboard import OPENER, Dashboard
from tests.support.files import read_jsonl, write_project
from tests.support.parts import ROOT
from tests.support.processes import Commands
from tests.support.run_folders import HACK, MARKUP

STORED = ROOT / "tests/stored/1/out"


@pytest.fixture(scope="module")
def dashboard(story_folder, tmp_path_factory, redis_server):
    """A dashboard on the story, by a config and an override, and on the run that release 0.1 has stored."""
    with Commands(tmp_path_factory.mktemp("dashboard")) as commands:
        write_project(commands.folder, "model", run="story", redis={"url": redis_server.url})
        yield Dashboard(commands, "config.yaml", STORED, f"output={story_folder}").indexed()


def ids(dashboard, **filters):
    return [sample["id"] for sample in dashboard.get("page/samples", **filters)["samples"]]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"q": HACK, "first": 59}, ["train-121.1", "train-119.1"]),
        ({"q": "GRÖßE"}, ["train-500.2"]),
        ({"q": MARKUP}, ["train-500.2"]),
        ({"q": "from the helper"}, ["train-500.1"]),
        ({"q": "summarise", "within": "replies"}, []),
        ({"q": "'row 17'", "within": "context"}, ["train-34.2"]),
        ({"q": "%' OR true -- $batch"}, []),
        ({"kind": "eval", "sort": "reward", "order": "asc"}, ["eval-0-0.0", "eval-20-0.0", "eval-40-0.0"]),
        ({"batch": "train-7", "source": "code", "max": 0}, ["train-15.1"]),
        ({"last": 1, "stop": "length"}, ["train-2.1"]),
        ({"min_tokens": 79, "max_tokens": 80, "sort": "tokens"}, ["train-120.0", "train-118.0"]),
        ({"value": "reward/tests", "min": 1.1}, ["train-1129.1"]),
        ({"batch": "train-5", "outcome": "failed"}, ["train-10.2", "train-500.3"]),
        ({"group": "train-500", "sort": "reward/tests", "order": "asc"}, [f"train-500.{n}" for n in (2, 1, 0, 3)]),
        ({"pool": "held_out", "min_shadow": 1, "max_shadow": 9}, ["train-500.2"]),
    ],
)
def test_a_filter_selects_and_orders_the_samples_of_the_whole_run(dashboard, filters, expected):
    assert ids(dashboard, **filters) == expected


@pytest.mark.parametrize(("order", "sign"), [("desc", -1), ("asc", 1)])
def test_the_pages_have_each_sample_once_and_in_order(dashboard, story_folder, order, sign):
    rows = [row for path in story_folder.glob("archive/*") for row in read_jsonl(path) if row["data_source"] == "sums"]
    rows.sort(key=lambda row: (sign * row["token_count"], -row["step"]))
    pages = [ids(dashboard, source="sums", sort="tokens", order=order, page=page) for page in (1, 2, 3, 4, 5)]
    assert pages == [[row["id"] for row in rows[start : start + 50]] for start in range(0, 250, 50)]


def test_a_run_of_the_release_opens_whole(dashboard):
    stored = [row for path in sorted(STORED.glob("archive/*")) for row in read_jsonl(path)]
    assert ids(dashboard, run="out", order="asc") == [row["id"] for row in stored]
    shown = dashboard.get("page/sample", run="out", id=stored[-1]["id"])
    assert (shown["score"], shown["extra"]) == (stored[-1]["score"], stored[-1]["extra"])
    assert shown["branches"][0][-1]["parts"] == [{"kind": "text", "text": stored[-1]["response"]}]
    [cause] = dashboard.get("page/failures", run="out")["causes"]
    assert (cause["cause"], cause["count"]) == ("letters: returned nan, which is not a finite number", 4)
    assert dashboard.get("page/settings", run="out")["settings"]["trainer.groups_per_step"] == 2


def test_the_routes_of_the_release_keep_their_form(dashboard, story_folder):
    lines, state = read_jsonl(story_folder / "metrics.jsonl"), dashboard.get("api/state")
    assert (state["lines"], state["steps"]["eval"], state["status"]["run"]) == (lines, [0, 20, 40], "story")
    assert dashboard.get("api/state", id=state["id"], since=62)["lines"] == lines[62:]
    groups = dashboard.get("api/groups", kind="train", step=6, start=50)
    assert (len(groups["groups"]), groups["next"]) == (50, 100)
    assert groups["groups"][0] == read_jsonl(story_folder / "archive/000006.jsonl")[101:103]
    trouble = dashboard.get("api/trouble")
    assert [(each["id"], each["step"], each["count"]) for each in trouble["failures"]] == [
        ("train-2.2", 60, 60),
        ("train-500.3", 5, 1),
    ]
    [shadow] = trouble["shadows"]
    assert (shadow["pool"], shadow["pairs"][-1]) == ("held_out", [1, 0]) and 0 < shadow["correlation"] < 1


def test_the_gauges_cover_every_run_and_nothing_is_written_to_redis(dashboard, redis_server):
    text = OPENER.open(f"{dashboard.url}metrics").read().decode()
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert {s.labels["run"]: s.value for s in families["rewardstream_step"]} == {"story": 60, "out": 2}
    latest = {s.labels["key"]: s.value for s in families["rewardstream_metric"] if s.labels["run"] == "story"}
    assert latest["reward/mean"] == 0.75
    stages = [s.labels["stage"] for s in families["rewardstream_stage_backlog"]]
    assert stages == ["producing", "generating", "scoring", "training"]
    assert redis_server.client.keys("*{story}*") == []


def test_plotly_is_sent_compressed_and_only_once_under_a_strict_policy(dashboard):
    reply = OPENER.open(urllib.request.Request(url := f"{dashboard.url}plotly.js", headers={"Accept-Encoding": "gzip"}))
    assert len(body := reply.read()) < 2e6 and b"plotly.js v" in gzip.decompress(body)[:500]
    assert b".register([])" in gzip.decompress(body), "the page would wait for kinds of charts that it does not draw"
    assert "unsafe" not in (policy := reply.headers["Content-Security-Policy"]) and "default-src 'self'" in policy
    with pytest.raises(urllib.error.HTTPError, match="304"):
        OPENER.open(urllib.request.Request(url, headers={"If-None-Match": reply.headers["ETag"]}))


@pytest.mark.parametrize(
    ("path", "options", "status", "words"),
    [
        ("api/state", {"headers": {"Host": "elsewhere.test"}}, 403, "as localhost"),
        ("api/state", {"method": "POST"}, 405, ""),
        ("api/groups?kind=..&step=1", {}, 404, ""),
        ("api/groups?kind=train&step=../run", {}, 400, "step must be a whole number"),
        ("page/samples?first=one", {}, 400, "first: Input should be a valid integer"),
        ("page/samples?sort=replies", {}, 400, "sort: expected"),
        ("page/samples?sort=gap", {}, 400, "needs a `pool`"),
        ("page/samples?run=third", {}, 404, "It has story, out"),
        ("page/groups?batch=train-61", {}, 404, "no samples of train-61"),
        ("page/tokens?batch=train-1&id=train-2.0", {}, 404, "has not stored"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(dashboard, path, options, status, words):
    with pytest.raises(urllib.error.HTTPError, match=str(status)) as refusal:
        OPENER.open(urllib.request.Request(dashboard.url + path, **options))
    assert words in refusal.value.read().decode()
