"""Starting a dashboard, asking its routes, and opening its page in headless Chromium."""

import asyncio
import json
import re
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

from tests.support.parts import program
from tests.support.processes import wait_for

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Dashboard:
    """A running `rewardstream dashboard`, whose index is in the folder `cache` beside the command."""

    def __init__(self, commands, *arguments, port=0, cache="cache"):
        environment = {"XDG_CACHE_HOME": str(commands.folder / cache)}
        self.process = commands.start("dashboard", *arguments, "--port", port, env=environment)
        wait_for(lambda: "is at" in self.process.log.read_text() or self.process.poll() is not None)
        found = re.search(r"http://127.0.0.1:(\d+)/", self.process.log.read_text())
        assert found, self.process.log.read_text()
        self.url, self.port = found.group(0, 1)

    def get(self, route, **parameters):
        return json.load(OPENER.open(f"{self.url}{route}?{urlencode(parameters)}"))

    def indexed(self):
        wait_for(lambda: all(run["index"]["progress"] == 1 for run in self.get("page/runs")))
        return self


@contextmanager
def chromium():
    """Yield a browser. Playwright runs an event loop meanwhile, so `asyncio.run` needs `beside_playwright`."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


def beside_playwright(function, *arguments):
    """Call a function that runs an event loop of its own. Playwright's loop is idle between its calls."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return function(*arguments)
    finally:
        asyncio._set_running_loop(loop)


@contextmanager
def checked_page(browser):
    """Yield a new page. Afterwards, no script may have failed, broken the security policy, or asked another host."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert [error for error in errors if not error.startswith("Failed to load resource")] == []
        assert all(url.startswith("http://127.0.0.1:") for url in requests)
        assert page.locator("body script, body img, a[href=x]").count() == 0 and page.title() != "taken"


def chart(page, title):
    """Return the chart with this title, once it has been drawn."""
    found = page.locator("figure", has=page.locator("h2", has_text=re.compile(f"^{re.escape(title)}(step \\d+)?$")))
    found.scroll_into_view_if_needed()
    found.locator(".trace").first.wait_for(state="attached")
    return found
