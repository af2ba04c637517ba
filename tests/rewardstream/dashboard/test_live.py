"""The page while things change: a run that goes on, a server that goes away, and a Redis that stops answering."""

import contextlib
import json
import re
import signal
from urllib.parse import urlencode

import psutil
import pytest
from playwright.sync_api import expect

from infra.messages.codec import encode
from infra.messages.types import Progress
from infra.streams.keys import Keys
from tests.support.dashboard import OPENER, Dashboard, chart
from tests.support.files import write_code, write_jsonl, write_project
from tests.support.parts import program
from tests.support.processes import Commands, free_port, wait_for
from tests.support.run_folders import MARKUP, RunWriter, scored

pytestmark = pytest.mark.slow


def add_step(run, step, errors=("tests: KeyError: 'a'",)):
    group = f"train-{step}"
    failed = [scored(group, 1 + n, None, error=error, traceback=f"in {error}") for n, error in enumerate(errors)]
    run.step(step, [[scored(group, 0, step / 10, response=f"Reply {step}"), *failed]])


@pytest.fixture
def run(tmp_path):
    writer = RunWriter(tmp_path / "out")
    for step in (1, 2):
        add_step(writer, step)
    return writer


def test_an_update_keeps_a_charts_reading_a_selection_and_a_list(commands, run, page):
    url = Dashboard(commands, "out").url
    page.goto(url)
    (reward := chart(page, "Reward")).locator(".plot").hover(position={"x": 60, "y": 50})
    expect(reward.locator("figcaption")).to_contain_text("step 1mean 0.1")
    (failures := page.context.new_page()).goto(f"{url}#failures")
    failures.locator(".failure pre").select_text()
    (samples := page.context.new_page()).goto(f"{url}#samples?q=reply")
    samples.get_by_role("searchbox").fill("half a wor")

    add_step(run, 3, ["tests: KeyError: 'b'", *["tests: a more frequent cause"] * 4])
    expect(reward.locator(".trace").first.locator(".point")).to_have_count(3)
    expect(reward.locator("figcaption")).to_contain_text("step 1mean 0.1")
    expect(failures.locator(".failure .count")).to_have_text(["4 samples", "3 samples"])
    assert failures.evaluate("getSelection().toString()").strip() == "in tests: KeyError: 'a'"
    expect(more := samples.get_by_role("button", name="Show the new samples")).to_be_visible()
    expect(samples.locator(".reply")).to_have_text(["Reply 2", "Reply 1"])
    expect(samples.get_by_role("searchbox")).to_have_value("half a wor")
    more.click()
    expect(samples.locator(".reply")).to_have_text(["Reply 3", "Reply 2", "Reply 1"])


def test_every_view_says_that_the_server_hangs_or_is_gone_and_then_recovers(commands, run, page):
    dashboard = Dashboard(commands, "out")
    page.goto(f"{dashboard.url}#groups")
    expect(page.locator("main")).to_contain_text("Reply 2")
    expect(notices := page.locator("#notices")).to_have_text("The run is not under way.")

    dashboard.process.send_signal(signal.SIGSTOP)
    page.get_by_label("Earlier step").click()
    expect(notices).to_contain_text("does not answer. This page has been out of date since")
    expect(page.locator("main")).to_have_text("The dashboard's server does not answer.")
    dashboard.process.send_signal(signal.SIGCONT)
    expect(page.locator("main")).to_contain_text("Reply 1")

    dashboard.process.terminate()
    assert dashboard.process.wait() == 0
    for view in ("Samples", "Overview", "Settings", "Failures"):
        page.get_by_role("link", name=view).click()
        expect(notices).to_contain_text("does not answer")
        expect(page.locator("main")).to_have_text("The dashboard's server does not answer.")
    Dashboard(commands, "out", port=dashboard.port)
    expect(page.locator("#total")).to_have_text("2 samples failed")
    expect(notices).to_have_text("The run is not under way.")


def test_a_long_run_keeps_its_spike_its_thirteen_series_and_distinct_labels(commands, tmp_path, page):
    lines = [
        {"step": step, "grad_norm": 100 if step == 777 else 1, "entropy": 3.35 + step * 1e-6}
        | {f"reward/r{n}": n for n in range(13)}
        for step in range(1, 2001)
    ]
    write_jsonl(RunWriter(tmp_path / "out").output.metrics, lines)
    page.goto(Dashboard(commands, "out").url)
    expect((reward := chart(page, "Reward")).locator(".legend li")).to_have_text([f"r{n} {n}" for n in range(13)])
    looks = reward.locator(".js-line").evaluate_all("all => all.map(({style}) => style.stroke + style.strokeDasharray)")
    assert len(set(looks)) == 13

    gradient = chart(page, "Gradient norm")
    label = gradient.locator(".ytick", has_text="100").bounding_box()
    top_of_the_curve = gradient.locator(".js-line").evaluate("line => line.getBoundingClientRect().top")
    assert top_of_the_curve == pytest.approx(label["y"] + label["height"] / 2, abs=3)

    labels = (entropy := chart(page, "Entropy")).locator(".ytick").all_text_contents()
    assert len(set(labels)) == len(labels) > 2
    expect(entropy.locator(".legend")).to_have_text("entropy 3.352")


def test_the_stages_show_backlogs_and_a_redis_that_hangs(commands, tmp_path, run, page, own_redis_server):
    write_project(tmp_path, "model", redis={"url": own_redis_server.url})
    keys, client = Keys("tiny"), own_redis_server.client
    client.xgroup_create(keys.trajectories, "pool:default", mkstream=True)
    for _ in range(3):
        client.xadd(keys.trajectories, {"v": 1})
    page.goto(Dashboard(commands, "config.yaml").url)
    expect(backlog := page.locator(".stage", has_text="scoring").locator(".backlog")).to_have_text("3 samples")
    expect(page.locator(".verdict")).to_contain_text("No producer is at work")
    client.xadd(keys.progress, encode(Progress(policy_version=3, weights="w")))
    expect(page.locator("#place")).to_have_text("step 3 of 30")

    redis = psutil.Process(client.info()["process_id"])
    redis.suspend()
    expect(page.locator(".verdict")).to_contain_text(paused := re.compile("Work is paused, since Redis at .* does not"))
    page.get_by_role("link", name="Groups").click()
    expect(page.locator("main")).to_contain_text("Reply 2")
    expect(page.locator("#notices")).to_contain_text(paused)
    redis.resume()
    page.get_by_role("link", name="Overview").click()
    expect(backlog).to_have_text("3 samples")


def test_the_page_and_prometheus_show_dead_entries_and_outdated_workers(
    commands, tmp_path, run, page, own_redis_server
):
    reward = write_code(tmp_path / "short.py", "def short(sample):\n    return 1\n")
    config = {"run": "r", "output": "out", "redis": {"url": own_redis_server.url}, "rewards": {"s": "short.py:short"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    keys, client = Keys("r"), own_redis_server.client
    commands.start("reward-worker", "config.yaml")
    dashboard, address = Dashboard(commands, "config.yaml"), f"127.0.0.1:{free_port()}"
    [old] = wait_for(lambda: client.hkeys(keys.workers))
    client.xadd(keys.trajectories, {"not": "ours"})
    reward.write_text(reward.read_text() + "# changed\n")
    commands.start("reward-worker", "config.yaml")
    run.metrics.append({"step": 3, f"reward/{MARKUP}\n\\": 0.5})

    def scraped(query):
        with contextlib.suppress(OSError):  # Prometheus may still be starting.
            answer = json.load(OPENER.open(f"http://{address}/api/v1/query?{urlencode({'query': query})}"))
            return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]

    job = {"job_name": "run", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{dashboard.port}"]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with Commands(tmp_path, program("prometheus")) as prometheus:
        prometheus.start("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
        page.goto(dashboard.url)
        expect(page.locator(".stage .warning")).to_have_text(f"Old rewards on {old.decode()}")
        expect(page.locator(".verdict")).to_contain_text("Dead entries: 1.")
        [(labels, _)] = wait_for(
            lambda: scraped("rewardstream_stage_outdated == 1 and on() rewardstream_dead == 1"), 60
        )
        assert (labels["run"], labels["stage"], labels["pool"]) == ("r", "scoring", "default")
        latest = {labels["key"]: value for labels, value in scraped("rewardstream_metric")}
        assert (latest["reward/mean"], latest[f"reward/{MARKUP}\n\\"]) == (0.2, 0.5)

        psutil.Process(client.info()["process_id"]).suspend()
        wait_for(lambda: scraped("rewardstream_up == 0 and on() up == 1"), 60)
