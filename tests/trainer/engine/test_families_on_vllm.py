"""What the trainer publishes for each family, on a real vLLM server that has the flags of a launched one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from urllib.error import URLError
from urllib.request import Request, urlopen

import numpy as np
import pytest

from infra.messages.tokens import Tokens
from infra.models.adapters import expert_matrices
from infra.models.pretrained import Pretrained
from infra.models.vllm_flags import model_flags
from infra.settings.schema import LoraSettings, RolloutSettings
from tests.support.families import FAMILIES, save_family
from tests.support.parts import peer_command
from tests.support.processes import wait_for
from tests.support.training import PROMPTS, Training, sampled, sampler_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

ROLLOUT = {"backend": "vllm", "devices": ["cpu"]}
NEED_BF16 = {"qwen3_next", "qwen3_5", "qwen3_5_moe"}  # vLLM's CPU kernel for their linear attention has no fp32.
# In bf16, rounding sometimes picks another expert. vLLM's DeepSeek on a CPU differs from transformers' even untrained.
INEXACT = {*NEED_BF16, "deepseek_v3"}
BROKEN_ON_A_CPU = {
    "lfm2": "vLLM's log-probabilities differ from plain transformers' by up to 0.3, even before training",
    "nemotron_h": "vLLM has no CPU kernel for experts without a gate",
}
ALL_FAMILIES = [
    pytest.param(family, marks=pytest.mark.xfail(family in BROKEN_ON_A_CPU, reason=BROKEN_ON_A_CPU.get(family, "")))
    for family in FAMILIES
]


class Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def is_up(self):
        with contextlib.suppress(URLError, ConnectionError), urlopen(f"{self._url}/health"):
            return True

    def post(self, route, **body):
        request = Request(self._url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request) as reply:
            return reply.read()

    def load(self, folder):
        """Returns the name under which the publication is served."""
        if (folder / "adapter_config.json").exists():
            self.post("/v1/load_lora_adapter", lora_name="adapter", lora_path=str(folder))
            return "adapter"
        self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
        self.post("/reset_prefix_cache")
        return "policy"

    def sampled(self, model="policy"):
        def sequence(prompt, seed):
            options = {"max_tokens": 6, "logprobs": 0, "return_token_ids": True, "seed": seed, "ignore_eos": True}
            [choice] = json.loads(self.post("/v1/completions", model=model, prompt=prompt, **options))["choices"]
            return Tokens.single_turn(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

        return [[sequence(prompt, seed) for seed in range(2)] for prompt in PROMPTS]


@contextlib.contextmanager
def serving(family, folder, lora, *more_flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lora = None if lora is None else LoraSettings(**lora)
    flags = [*model_flags(Pretrained(str(folder)), RolloutSettings(**ROLLOUT), lora), *more_flags]
    command = [*peer_command("TEST_VLLM"), str(folder), "--host", "127.0.0.1", "--port", str(port), *flags]
    command += ["--served-model-name", "policy", "--max-model-len", "256"]
    command += ["--dtype", "bfloat16" if family in NEED_BF16 else "float32"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    log, server = folder.parent / "server.log", Server(port)
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        wait_for(lambda: server.is_up() or process.poll() is not None, 400)
        if process.poll() is not None and "No module named 'torchvision'" in log.read_text():
            pytest.skip("this family needs a vLLM that has torchvision")
        assert process.poll() is None
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


def assert_follows(family, training, before, after):
    """The trainer must agree with what was sampled after its step, and clearly not with what was sampled before."""
    if family in INEXACT:
        assert training.gap(after, np.mean) < training.gap(before, np.mean) / 4
    else:
        assert training.gap(after) < 1e-3 < training.gap(before) / 3


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_server_follows_a_lora_trainer(family, tmp_path):
    original = save_family(family, tmp_path / "model")
    training = Training(original, tmp_path, ROLLOUT, lora={})
    with serving(family, original, {}) as server:
        training.step(before := server.sampled())
        assert_follows(family, training, before, server.sampled(server.load(training.publish())))


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_server_reads_all_trained_weights(family, tmp_path):
    """On a CPU, vLLM cannot reload experts. So a mixture's server starts on the publication, which tests its format."""
    original = save_family(family, tmp_path / "model")
    training = Training(original, tmp_path, {"backend": "vllm"})
    training.step(before := sampled(sampler_model(original)))
    published = training.publish()
    if expert_matrices(training.policy.model):
        with serving(family, published, None, "--tokenizer", str(original)) as server:
            assert_follows(family, training, before, server.sampled())
    else:
        with serving(family, original, None) as server:
            assert_follows(family, training, before, server.sampled(server.load(published)))
