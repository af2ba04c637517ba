"""Starting `rewardstream serve` for a test, and calling it as a program in another language would."""

import http.client
import json
import re
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.files import write_code
from tests.support.pages import blocks
from tests.support.processes import wait_for

DOCUMENTED_URL = "http://HOST:8080"
"""The server's address in the manual's examples."""

REWARDS = """
    import asyncio, pathlib, time

    def act(sample):
        return eval(sample.response)

    def size(sample):
        return len(sample.response)

    def rank(samples):
        responses = sorted(sample.response for sample in samples)
        return [responses.index(sample.response) for sample in samples]

    async def gated(sample):
        \"\"\"Note the call in the file that the row names, and wait until the file GATE.open exists.\"\"\"
        if gate := sample.extra.get("gate"):
            with open(gate, "a") as file:
                print(sample.response, file=file)
            while not pathlib.Path(gate + ".open").exists():
                await asyncio.sleep(0.02)
        return 1.0
"""


class HttpAnswer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def documented(language, marker, page="scoring.md"):
    """Return the text of the page's one block that contains `marker`."""
    [text] = (block.text for block in blocks(language) if block.page.name == page and marker in block.text)
    return text


def write_config(folder, **sections):
    """Write `rewards.py` and `service.yaml`, and return the config's path."""
    write_code(folder / "rewards.py", REWARDS)
    return write_code(folder / "service.yaml", json.dumps(sections))


class ScoringServer:
    """A running `rewardstream serve` on a free loopback port."""

    def __init__(self, commands, config, *arguments, token=None, env=None, port=0):
        self.process = commands.start("serve", config, "--port", port, *arguments, env=env)
        self.token = token

        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Scoring at (http://127\.0\.0\.1:(\d+))", self.log)

        found = wait_for(announced)
        self.url, self.port = found[1], int(found[2])

    @property
    def log(self):
        return self.process.log.read_text()

    def send(self, body=None, path="/v1/score", token=None, headers=None):
        """Send a request, and return its open connection. A dictionary is sent as JSON, and no body makes it a GET."""
        token = self.token if token is None else token
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, *arguments, **options):
        return answer_on(self.send(*arguments, **options))

    def scores(self, rows, token=None, **keys):
        answer = self.ask({"samples": rows, **keys}, token=token)
        assert answer.status == 200, answer.text
        return answer.json["scores"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask(path="/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        [value] = (s.value for s in samples if (s.name, s.labels) == (f"rewardstream_http_{name}", labels))
        return value


def answer_on(connection):
    """Wait for the answer to the request on a connection, and close the connection."""
    try:
        response = connection.getresponse()
        return HttpAnswer(response.status, response.headers, response.read().decode())
    finally:
        connection.close()
