"""The manual's instructions for verl and TRL, followed to the letter: the light install, the code and the settings."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from tests.support.files import write_code
from tests.support.parts import ROOT, peer_command, run_peer
from tests.support.processes import REWARDSTREAM, free_port
from tests.support.serving import DOCUMENTED_URL, ScoringServer, documented, write_config

SECTIONS = {"scoring": {"workers": 1}, "serve": {"tokens": {"team": "a-token"}}}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("SCORING_TOKEN", "a-token")


def test_the_light_install_has_the_version_and_the_ranges_of_the_whole_product():
    whole, light = (tomllib.loads((ROOT / f / "pyproject.toml").read_text())["project"] for f in ("", "deploy/client"))
    assert (light["name"], light["version"]) == (whole["name"], whole["version"] + "+client")
    assert set(light["optional-dependencies"]["redis"]) <= set(whole["dependencies"])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_light_install_changes_no_other_package_and_scores(commands, tmp_path):
    scripts = tmp_path / "venv/bin"
    variables = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}

    def shell(line, folder=tmp_path, status=0):
        done = subprocess.run(line, shell=True, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * bool(status)

    def packages():
        code = "import importlib.metadata as m; print(*(d.name + '==' + d.version for d in m.distributions()))"
        return set(shell(f'python -c "{code}"').split())

    shell(f"{sys.executable} -m uv venv --seed venv && {sys.executable} -m uv pip install -p venv aiohttp==3.9.0")
    before = packages()
    shell(documented("sh", "./deploy/client\n"), ROOT)
    assert [name.partition("==")[0] for name in packages() ^ before] == ["rewardstream"]

    server = ScoringServer(commands, write_config(tmp_path, rewards={"exact": "exact"}, **SECTIONS))
    calls = """
import asyncio
from rewardstream import InputError, RunError, Sample, Score
print(asyncio.run(compute_score("sums", "4", "4", {"image": print})))
print(client.for_trl(on_failure=None)(prompts=["q", "q"], completions=["4", "5"], ground_truth=["4", None]))
"""
    write_code(tmp_path / "over_http.py", documented("python", "for_verl").replace(DOCUMENTED_URL, server.url) + calls)
    assert shell("python over_http.py") == "{'score': 1.0, 'failed': 0.0}\n[1.0, None]\n"

    write_code(tmp_path / "own_workers.py", documented("python", "Client.start"))
    with_redis = documented("sh", "client[redis]").strip()
    assert with_redis in shell("python own_workers.py", status=1)
    shell(f"{sys.executable} -m uv {with_redis} -p {scripts.parent}", ROOT)
    shell("python own_workers.py")
    assert not {"torch", "transformers", "numpy"} & {name.partition("==")[0] for name in packages()}


@pytest.mark.verl
@pytest.mark.timeout(900)
def test_verl_gets_its_rewards_with_the_documented_file_and_settings(tmp_path, real_model):
    words = shlex.split(documented("sh", "verl.trainer.main_ppo").replace("\\\n", ""))
    settings = [word for word in words if "=" in word]
    [file] = re.findall(r"a file `(\w+\.py)`", (ROOT / "docs/scoring.md").read_text())
    port = str(free_port())
    write_code(tmp_path / file, documented("python", "for_verl").replace(DOCUMENTED_URL, f"http://127.0.0.1:{port}"))
    config = write_config(tmp_path, rewards={"act": "rewards.py:act"}, **SECTIONS)
    serve = [REWARDSTREAM, "serve", str(config), "--port", port]
    responses = ["2", "1 / 0", "float(sample.ground_truth)", "sample.extra['index']"]
    given = json.dumps([real_model, str(tmp_path), serve, settings, responses])
    result = run_peer(peer_command("TEST_VERL"), "peer_verl.py", given)
    assert result == {"rewards": [2, 0, 7, 3], "failed": [0, 1, 0, 0]}


@pytest.mark.trl
@pytest.mark.timeout(900)
def test_trl_trains_on_its_rewards_with_the_documented_code(commands, tmp_path, tiny_model):
    command = peer_command("TEST_TRL")
    write_code(tmp_path / "r.py", "def f(sample): return sample.ground_truth + sample.response.count('a')")
    server = ScoringServer(commands, write_config(tmp_path, rewards={"f": "r.py:f"}, **SECTIONS))
    program = write_code(tmp_path / "train.py", documented("python", "for_trl").replace(DOCUMENTED_URL, server.url))
    result = run_peer(command, "peer_trl.py", tiny_model, program, tmp_path)
    assert len(result["ours"]) == 3 and min(result["ours"]) >= 10
    assert result["ours"] == pytest.approx(result["direct"])
