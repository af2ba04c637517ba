"""Linear layers on oneDNN, against torch's own."""

import copy

import pytest
import torch

from agent_workers.backends.sampler import Sampler
from agent_workers.generation import GenerationRequest
from infra.messages.tokens import Tokens
from infra.models.forward import cpu_products
from infra.settings.schema import RolloutSettings
from tests.support.families import make_family
from tests.support.learning import distance, flat, make_learner
from tests.support.models import VOCABULARY, make_model, make_tokenizer
from tests.support.training import assert_sampled_from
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


@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize("out_features", [9, 80])
def test_onednn_gets_no_second_operand_with_gaps(monkeypatch, rows, out_features):
    product, operands = torch.ops.mkldnn._linear_pointwise, []

    def recorded(first, second, *options):
        operands.append(second)
        return product(first, second, *options)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", recorded)
    cpu_products.speed_up_linear_layers(layer := torch.nn.Linear(70, out_features, bias=False))
    last_positions = torch.randn(rows, 3, 70, requires_grad=True)[:, -1:]
    output = layer(last_positions)
    output.backward(torch.randn(rows, 3, out_features)[:, -1:])
    assert torch.allclose(output, last_positions @ layer.weight.T, atol=1e-4)
    assert operands and all(operand.is_contiguous() or operand.T.is_contiguous() for operand in operands)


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


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_long_replies_are_sampled_from_the_present_weights(family):
    sampler = Sampler(model := make_family(family), make_tokenizer(), RolloutSettings())
    sampler._end_ids = frozenset()
    for _ in range(2):
        [[(_, done)]] = sampler.generate([GenerationRequest((1, 9, 7), 0, 20)])
        plain = make_family(family)
        plain.load_state_dict(model.state_dict())
        assert_sampled_from(plain, [[Tokens.single_turn((1, 9, 7), done.ids, done.log_probs)]])
        model.model.layers[1].self_attn.v_proj.weight.data.neg_()
