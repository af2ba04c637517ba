"""Linear layers on oneDNN, against torch's own."""

import copy

import pytest
import torch

from infra.models import cpu_products
from tests.support.learning import distance, flat, make_learner
from tests.support.models import VOCABULARY, make_model
from trainer.batches.samples import TrainingSample


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(cpu_products, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(cpu_products, "_SMALLEST_MATRIX", 1)


@pytest.mark.parametrize("rows", [0, 1, 5, 40, 100])
@pytest.mark.parametrize(("has_bias", "is_frozen"), [(False, False), (True, True)])
def test_a_layer_gives_the_same_output_and_gradients(rows, has_bias, is_frozen):
    plain = torch.nn.Linear(70, 9, bias=has_bias).requires_grad_(not is_frozen)
    cpu_products.speed_up_linear_layers(fast := copy.deepcopy(plain))
    inputs, results = torch.randn(2, rows, 70, requires_grad=True), []
    for layer in (fast, plain):
        output = layer(inputs)
        trained = [inputs, *(p for p in layer.parameters() if p.requires_grad)]
        results.append(flat([output, *torch.autograd.grad(output.square().sum(), trained)]))
    assert torch.allclose(*results, atol=1e-3)


def test_the_trainer_gets_the_same_gradient(monkeypatch):
    def gradient():
        policy = make_learner(make_model()).policy
        [pack] = policy.packs([[TrainingSample.made_up([1] * 70, [token] * 9) for token in (6, VOCABULARY - 1)]])
        log_probs = policy(pack)[0]
        with torch.profiler.profile() as profile:
            log_probs.sum().backward()
        products = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
        return flat(p.grad.to_dense() for p in policy.parameters()), products

    found, products = gradient()
    monkeypatch.setattr(cpu_products, "_is_amd_with_avx512", lambda: False)
    expected, none = gradient()
    assert distance(found, expected) < 1e-5
    assert products and not none
