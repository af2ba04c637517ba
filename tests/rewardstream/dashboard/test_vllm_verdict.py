"""The page's verdict on a run that waits for its vLLM replicas. The run and the browser share the test's event loop."""

import re

import pytest
from playwright.async_api import async_playwright, expect

from infra.coordination.heartbeat import PRODUCING, WorkerReport, send_heartbeats
from infra.streams.broker import Broker
from infra.tasks import race
from tests.support.dashboard import QUIET, Dashboard
from tests.support.parts import program
from tests.support.run import InProcessRun
from tests.support.vllm import FakeVllm


@pytest.mark.slow
async def test_slow_replicas_are_the_bottleneck_and_more_are_advised(
    commands, tmp_path, tiny_model, redis_server, run_name
):
    async def read_the_page():
        async with async_playwright() as playwright:
            page = await (await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)).new_page()
            await page.goto(url)
            advice = re.compile(r"Generating is the bottleneck: about ([3-9]|\d\d+) vLLM replicas would keep up")
            await expect(page.locator(".verdict")).to_contain_text(advice, timeout=120_000)
            await expect(page.locator(".stage.slow h2")).to_have_text("generating1 worker")
            assert first.requests and second.requests
            verdicts.append(await page.locator(".verdict").text_content())

    run, verdicts = InProcessRun(tmp_path, tiny_model, redis_server, run_name), []
    async with FakeVllm(0.3) as first, FakeVllm(0.3) as second, Broker(redis_server.url, run_name) as broker:
        rollout = {"backend": "vllm", "urls": [first.url, second.url], "group_size": 2, "max_new_tokens": 4}
        run.configure(range(8), rollout=rollout, trainer={"steps": 1000, "groups_per_step": 2, "max_staleness": 0})
        url = Dashboard(commands, "config.yaml").url
        producer = send_heartbeats(broker, WorkerReport(name="producer", stage=PRODUCING))
        await race(run.train(), producer, read_the_page())
    assert verdicts, "the run has ended before the page showed a verdict"
