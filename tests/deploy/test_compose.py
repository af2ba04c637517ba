"""The files for Compose and Kubernetes. No Docker engine is needed: the services run as plain processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter

import pytest
from ruamel.yaml import YAML

from infra.settings.load import load_config
from infra.streams.keys import Keys
from tests.support.files import read_jsonl, step_lines, write_project
from tests.support.parts import ROOT, missing, program
from tests.support.processes import Commands, free_port, wait_for
from tests.support.s3 import BUCKET
from tests.support.serving import ScoringServer

ROLES = ("producers", "agent_workers", "reward_workers", "trainer", "jobs")


def services(*files, profile=None):
    if shutil.which("docker-compose"):
        compose = ["docker-compose"]
    elif subprocess.run("docker compose version", shell=True, capture_output=True).returncode == 0:
        compose = ["docker", "compose"]
    else:
        missing("Docker Compose")
    options = [word for file in ("docker-compose.yml", *files) for word in ("-f", ROOT / file)]
    options += ["--profile", profile] if profile else []
    return json.loads(subprocess.check_output([*compose, *options, "config", "--format", "json"]))["services"]


@pytest.mark.parametrize("files", [[], ["docker-compose.gpu.yml"]])
def test_services_can_be_scaled_and_none_is_root_or_published(files, monkeypatch):
    found = services(*files)
    assert set(found) == {"redis", *ROLES, *["vllm"] * len(files)}
    for service in found.values():
        assert not {"ports", "container_name", "privileged"} & set(service)
        assert service["user"] in ("1000:1000", "redis") and service["restart"].startswith("on-failure")
    for name, value in found["agent_workers"]["environment"].items():
        monkeypatch.setenv(name, value)
    config = load_config(ROOT / "rewardstream/quickstart/config.yaml")
    assert (str(config.output), config.rollout.urls) == ("/runs/quickstart", ["http://vllm:8000"] * len(files))

    def users_of(path):
        return {name for name in found for volume in found[name].get("volumes", []) if volume["target"] == str(path)}

    assert users_of("/runs") == {"trainer", "jobs"} and "volumes" not in found["producers"]
    assert users_of(config.trainer.weights_url.get_secret_value().removeprefix("file://")) == {
        "trainer",
        "agent_workers",
    }
    assert users_of(config.trainer.weights_cache) == ({"agent_workers", "vllm"} if files else set())


def test_the_overrides_in_the_docs_are_valid(tmp_path):
    project, sandbox = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (tmp_path / "a.yml").write_text(project)
    (tmp_path / "b.yml").write_text(sandbox)
    worker = services(tmp_path / "a.yml", tmp_path / "b.yml")["reward_workers"]
    assert {volume["target"] for volume in worker["volumes"]} == {"/cache", "/project"}
    assert worker["security_opt"]


def test_the_manifests_fit_their_schemas_and_their_commands_parse(monkeypatch):
    import kubernetes_validate

    folder = ROOT / "deploy/kubernetes"
    listed = YAML(typ="safe").load(folder / "kustomization.yaml")["resources"]
    assert sorted([*listed, "kustomization.yaml"]) == sorted(path.name for path in folder.iterdir())
    manifests = [manifest for name in listed for manifest in YAML(typ="safe").load_all(folder / name)]
    for manifest in (manifest for manifest in manifests if not manifest["apiVersion"].startswith("keda")):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    pods = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]
        for each in manifests
        if "template" in each.get("spec", {})
    }
    assert [name for name, pod in pods.items() if "rewardstream-runs" in str(pod)] == ["rewardstream-trainer"]
    with_store = {name for name, pod in pods.items() if "rewardstream-weights" in str(pod)}
    assert with_store == {"rewardstream-trainer", "rewardstream-agent-workers"}
    by_kind = {manifest["kind"]: manifest for manifest in manifests if "server" not in manifest["metadata"]["name"]}
    for name, value in by_kind["ConfigMap"]["data"].items():
        monkeypatch.setenv(name, value)
    [container] = by_kind["Deployment"]["spec"]["template"]["spec"]["containers"]
    config = load_config(ROOT / "rewardstream/quickstart/config.yaml", container["command"][3:])
    assert config.settings.trainer is None
    scaled = by_kind["ScaledObject"]["spec"]
    assert scaled["scaleTargetRef"]["name"] == by_kind["Deployment"]["metadata"]["name"]
    triggers, keys = [trigger["metadata"] for trigger in scaled["triggers"]], Keys(config.run)
    [watched] = {(trigger["stream"], trigger["consumerGroup"]) for trigger in triggers if "stream" in trigger}
    assert [watched] == keys.scoring_groups(config.pools)
    assert [trigger["listName"] for trigger in triggers if "listName" in trigger] == [keys.queued(*watched)]


def start_server(commands, command, variables):
    """Run a container's command for the server, but on loopback and on a free port."""
    assert command[:2] == ["rewardstream", "serve"] and command[3:] == ["--host", "0.0.0.0", "--port", "8080"]
    return ScoringServer(commands, ROOT / "rewardstream/quickstart" / command[2], env=variables, token="a-token")


@pytest.mark.slow
def test_the_compose_server_is_healthy_only_while_redis_answers(commands, own_redis_server):
    service = services(profile="server")["server"]
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 8080)]
    variables = {"REWARDSTREAM_REDIS__URL": own_redis_server.url, "REWARDSTREAM_SERVE__TOKENS__SEARCH": "a-token"}
    server = start_server(commands, service["command"], service["environment"] | variables)
    check = [sys.executable, *(word.replace("8080", str(server.port)) for word in service["healthcheck"]["test"][2:])]
    assert (subprocess.call(check), server.scores([])) == (0, [])
    own_redis_server.__exit__()
    assert subprocess.call(check) == 1


@pytest.mark.slow
def test_the_kubernetes_server_leaves_the_service_while_redis_is_down_but_is_not_restarted(commands, own_redis_server):
    deployment, service = YAML(typ="safe").load_all(ROOT / "deploy/kubernetes/server.yaml")
    pod = deployment["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    variables = {
        "REWARDSTREAM_REDIS__URL": own_redis_server.url,
        container["envFrom"][1]["prefix"] + "search": "a-token",
    }
    server = start_server(commands, container["command"], variables)

    def probes():
        paths = (container[probe]["httpGet"]["path"] for probe in ("readinessProbe", "livenessProbe"))
        return [server.ask(path=path, token="").status for path in paths]

    assert (probes(), server.scores([])) == ([200, 200], [])
    assert server.metric("requests_total", team="search", code="200") == 1
    own_redis_server.__exit__()
    assert probes() == [503, 200]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_reward_workers_scale_from_one_to_four_and_back_during_a_run(
    tmp_path, tiny_model, installed_program, s3, monkeypatch
):
    monkeypatch.setenv("WEIGHTS_URL", s3.url(f"{BUCKET}/compose"))
    found, port = services(), str(free_port())
    rewards = {"letters": {"use": "rewards.py:letters", "kwargs": {"seconds": 0.12}}}
    write_project(tmp_path, tiny_model, rewards=rewards, trainer={"steps": 30, "groups_per_step": 4})

    def up(name):
        """Start a service's command. Only Redis's address and the output folder differ from those in a container."""
        service = found[name]
        changed = {k: v.replace("@redis:6379", f"@127.0.0.1:{port}") for k, v in service["environment"].items()}
        assert service["command"][0] == "rewardstream"
        has_output = any(volume["target"] == "/runs" for volume in service.get("volumes", []))
        changed["REWARDSTREAM_OUTPUT"] = str(tmp_path / ("out" if has_output else "unmounted"))
        return roles.start(*service["command"][1:], env=changed)

    def most_calls_at_once(steps):
        """Wait for that many further steps, and return the most reward calls that ran at one time meanwhile."""
        since, last = time.monotonic(), len(step_lines(tmp_path)) + 1 + steps
        wait_for(lambda: len(step_lines(tmp_path)) >= last, 120)
        calls = [call for call in read_jsonl(tmp_path / "calls.jsonl") if call["began"] > since]
        return max(sum(other["began"] <= call["began"] < other["ended"] for other in calls) for call in calls)

    def workers():
        return {call["worker"] for call in read_jsonl(tmp_path / "calls.jsonl")}

    with Commands(tmp_path, program("redis-server")) as redis, Commands(tmp_path, installed_program) as roles:
        redis.start(*found["redis"]["command"][1:], "--port", port, "--bind", "127.0.0.1")
        check = found["redis"]["healthcheck"]["test"][1].replace("redis-cli", f"redis-cli -p {port}")
        wait_for(lambda: not subprocess.call(check, shell=True, env=os.environ | found["redis"]["environment"]))
        assert subprocess.call(check, shell=True) != 0, "it needs the password"
        started = [up(name) for name in ROLES]
        wait_for(lambda: step_lines(tmp_path), 180)
        alone = most_calls_at_once(2)
        more = [up("reward_workers") for _ in range(3)]
        wait_for(lambda: len(workers()) == 4)
        together = most_calls_at_once(6)
        for worker in more:
            worker.terminate()
        assert [worker.wait(15) for worker in more] == [0] * 3
        alone_again = most_calls_at_once(2)
        assert [role.wait(200) for role in started] == [0] * 5, [role.log.read_text() for role in started]
        assert up("reward_workers").wait(60) == 0, "one that is started late ends too"
    assert not (tmp_path / "unmounted").exists()
    assert (alone, together, alone_again) == (1, 4, 1)
    assert [(line["step"], line["samples/trained"]) for line in step_lines(tmp_path)] == [(n, 16) for n in range(1, 31)]
    calls = Counter(call["row"] for call in read_jsonl(tmp_path / "calls.jsonl") if call["row"] >= 0)
    assert list(calls.values()) == [4] * 120
