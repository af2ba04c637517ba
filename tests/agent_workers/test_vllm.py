"""Whole runs on real vLLM servers."""

import json
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.files import eval_lines, step_lines
from tests.support.parts import peer_command
from tests.support.processes import have_ended, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(2400)]


def quickstart(commands, *overrides):
    commands.run("init", "q")
    short_blocks = "rollout.args=--block-size=32"  # so that the prefix cache has these short prompts
    command = f"rollout.command={json.dumps(peer_command('TEST_VLLM'))}"
    return (
        "run",
        "q/config.yaml",
        "output=out",
        "rollout.backend=vllm",
        "rollout.devices=cpu",
        command,
        short_blocks,
        *overrides,
    )


def servers_of(commands):
    return [process for process in commands.living() if "--logprobs-mode" in process.cmdline()]


def requests_running(server):
    words = server.cmdline()
    with urlopen(f"http://127.0.0.1:{words[words.index('--port') + 1]}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return sum(s.value for family in families if family.name == "vllm:num_requests_running" for s in family.samples)


def test_the_engine_does_not_outlive_a_killed_run(commands, tmp_path, real_model):
    run = commands.start(*quickstart(commands, "data.eval=null"))
    wait_for(lambda: step_lines(tmp_path) or run.poll() is not None, 900)
    [server] = servers_of(commands)
    started = server.children(recursive=True)
    assert any("EngineCore" in process.name() for process in started)
    run.kill()
    wait_for(lambda: have_ended(started), 10)


def test_the_quickstart_learns_while_one_of_two_replicas_is_killed(commands, tmp_path, real_model):
    run = commands.start(*quickstart(commands, "rollout.replicas=2"))
    wait_for(lambda: len(step_lines(tmp_path)) >= 8 or run.poll() is not None, 900)
    servers = servers_of(commands)
    assert len(servers) == 2, run.log.read_text()
    wait_for(lambda: requests_running(servers[0]))
    servers[0].kill()
    assert run.wait() == 0, run.log.read_text()
    assert [(line["step"], line["samples/trained"]) for line in step_lines(tmp_path)] == [(n, 64) for n in range(1, 31)]
    before, after = (line["eval/correct"] for line in eval_lines(tmp_path))
    print(f"eval/correct: {before} -> {after}")
    assert before < 0.5 and after > 0.75


@pytest.mark.parametrize(
    "overrides",
    [
        ["rollout.temperature=0.7", "trainer.learning_rate=3e-5"],
        ["rollout.temperature=1.3", "trainer.lora.rank=8", "trainer.learning_rate=1e-3", "scoring.mode=colocate"],
    ],
    ids=["all weights", "an adapter, taking turns"],
)
def test_its_log_probabilities_are_the_trainers_before_and_after_updates(commands, tmp_path, real_model, overrides):
    commands.run(*quickstart(commands, "trainer.steps=3", "trainer.max_staleness=0", "data.eval=null", *overrides))
    gaps = [line["log_prob_gap"] for line in step_lines(tmp_path)]
    print(gaps)
    assert len(gaps) == 3 and max(gaps) < 1e-3
