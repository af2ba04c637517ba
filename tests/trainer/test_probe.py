"""The weight probe in bf16. The server is a second copy of the model with bf16 weights, which rounds differently."""

import copy
import statistics

import pytest
import torch
import transformers

from infra.settings.schema import RolloutSettings
from infra.weights.probe import Probe, distance
from tests.support.learning import LENGTHS, compute_in_bf16, make_groups, make_learner, settings_with, update
from tests.support.models import VOCABULARY, make_tokenizer
from trainer.engine.settings import EngineSettings
from trainer.engine.weights.probe import Prober

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def make_model(kind, seed=0, spread=0.2, layers=3):
    sizes = {**SIZES, **(EXPERTS if kind == "mixtral" else {}), "num_hidden_layers": layers}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, initializer_range=spread, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class ProbedTraining:
    def __init__(self, model, monkeypatch, tmp_path):
        self.server, self.learner, self.last = copy.deepcopy(model).to(torch.bfloat16), make_learner(model), None
        compute_in_bf16(monkeypatch)
        setup = EngineSettings(
            model="", output=tmp_path, rollout=RolloutSettings(backend="vllm"), trainer=settings_with()
        )
        self.prober, self.groups = Prober(self.learner.policy, make_tokenizer(), setup), make_groups(LENGTHS["short"])

    def step(self, rate):
        update(self.learner, self.groups[:1], rate=rate, loss="decoupled")

    def publish(self, reload=True, remember=True):
        """Returns what the probe finds wrong with the server."""
        self.probe = self.prober.measure()
        if reload:
            self.server.load_state_dict(self.learner.policy.model.state_dict())
        self.served = served_by(self.server, self.probe)
        problem = self.probe.problem(self.served, self.last)
        self.last = self.probe.reading(self.served, self.last) if remember else None
        return problem


@torch.no_grad()
def served_by(model, probe):
    ids = torch.tensor(probe.passages)
    return model(ids).logits[:, :-1].float().log_softmax(-1).gather(2, ids[:, 1:, None]).flatten().tolist()


def test_a_server_in_fp32_passes_when_publishing_in_bf16_has_rounded_the_steps_away(tmp_path):
    model = make_model("llama").bfloat16().float()
    server, learner = copy.deepcopy(model), make_learner(model)
    rollout = RolloutSettings(backend="vllm", dtype="bfloat16")
    prober = Prober(
        learner.policy,
        make_tokenizer(),
        EngineSettings(model="", output=tmp_path, rollout=rollout, trainer=settings_with()),
    )
    for _ in range(3):
        update(learner, make_groups(LENGTHS["short"])[:1], rate=1e-5, loss="decoupled")
        probe = prober.measure()
        server.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
        assert probe.problem(served := served_by(server, probe)) is None
        assert distance(served, probe.log_probs) < 1e-4 < distance(served, served_by(model, probe))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_healthy_server_passes_at_any_rate_and_one_that_skips_a_step_of_1e_6_is_caught(kind, monkeypatch, tmp_path):
    training = ProbedTraining(make_model(kind), monkeypatch, tmp_path)
    for rate in (0, 1e-9, 1e-8, 1e-6, 1e-3):
        training.step(rate)
        assert training.publish() is None
    assert distance(training.served, training.probe.log_probs) > 0.01, "the noise is that of bf16"
    training.step(1e-6)
    assert "still those of earlier weights" in training.publish(reload=False)


def test_a_stale_server_whose_answers_never_repeat_is_caught_once_training_has_moved_on(monkeypatch, tmp_path):
    training, problems = ProbedTraining(make_model("llama"), monkeypatch, tmp_path), []
    for step in range(6):
        training.step(1e-3)
        problems.append(training.publish(reload=step < 2, remember=False))
    assert problems[:2] == [None, None] and "its log-probabilities are still those of earlier weights" in problems
    assert len(training.probe.earlier) == 4


def test_the_tolerance_grows_with_a_models_own_noise(monkeypatch, tmp_path):
    training = ProbedTraining(make_model("mixtral", spread=0.4, layers=6), monkeypatch, tmp_path)
    assert training.publish() is None
    assert statistics.fmean(abs(a - b) for a, b in zip(training.served, training.probe.log_probs, strict=True)) > 0.5
    assert "Is it the same model?" in training.probe.model_copy(update={"noise": 0}).problem(training.served)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_another_model_is_caught(kind, monkeypatch, tmp_path):
    training = ProbedTraining(make_model(kind), monkeypatch, tmp_path)
    training.server = make_model(kind, seed=1)
    assert "Is it the same model?" in training.publish(reload=False)


def test_a_server_that_gives_nan_is_caught():
    assert Probe(passages=[[1, 2, 3, 4]], log_probs=[-1.0] * 3).problem([float("nan"), -1.0, -1.0])
