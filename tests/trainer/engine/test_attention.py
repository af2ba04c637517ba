"""Attention on a pack: its tiles, its kernels, and the setting `model.attention`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from infra.errors import InputError
from infra.models.forward.attention import check_attention, head_sizes
from infra.models.loading import CPU, use_attention
from infra.models.pretrained import Pretrained
from infra.settings.attention import FLASH_MODULES
from infra.settings.schema import RolloutSettings
from tests.support.families import FAMILIES, load_plainly, make_family, save_family
from tests.support.gradients import per_call_log_probs
from tests.support.learning import TEMPERATURE, distance, flat
from tests.support.training import sampler_model
from tests.trainer.trees import MIXED, groups, grow, text
from trainer.engine.forward.attention import kernels
from trainer.engine.forward.attention.interface import AttentionPlan
from trainer.engine.forward.attention.self_test import check_kernels
from trainer.engine.forward.attention.tiled import Visibility, tiled_attention
from trainer.engine.forward.pack import evaluate_samples
from trainer.engine.forward.packing import shared_packs
from trainer.engine.forward.policy import Policy

QUICK = {"gpt_oss", "qwen3_5"}
EACH_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
BRANCHED = [
    grow([(-1, text(90, 0), text(80, 1)), (40, text(3, 2), text(9, 3)), (-1, text(7, 4), text(3, 5))]),
    *(grow([(-1, text(90, 0), text(length, length))]) for length in (70, 12, 3)),
    grow([(-1, text(20, 6), text(5, 7))]),
]


def pack_of(rollouts):
    [pack] = shared_packs([[rollout.sample() for rollout in rollouts]], 100_000)
    return pack


def whole_mask(pack, horizons):
    indexes = np.arange(len(pack.ids))[:, None]
    return (indexes >= indexes.T) & (indexes < pack.subtree_ends) & (horizons[:, None] <= pack.positions)


@settings(max_examples=25)
@given(groups(MIXED), st.sampled_from([1, 6, 128, 600, 10**6]), st.booleans())
def test_each_pair_of_a_query_and_a_key_that_it_sees_is_in_exactly_one_tile(rollouts, window, is_chunked):
    pack = pack_of(rollouts[:2])
    horizons = pack.positions // window * window if is_chunked else pack.positions - window + 1
    visibility, covered = Visibility(pack, horizons, CPU), np.zeros((len(pack.ids),) * 2, np.int8)
    for tile in visibility.tiles:
        part = covered[tile.queries, tile.keys]
        if tile.kind == "masked":
            part += visibility.mask(tile).numpy()
        else:
            part += np.tri(len(part), dtype=np.int8) if tile.kind == "causal" else 1
    assert np.array_equal(covered, whole_mask(pack, horizons))


def kernel_errors(name, device, dtype, window=10**6, softcap=None, has_sinks=False, size=16, value_size=16):
    """Returns the distances of the output and of each gradient from those of one softmax under the whole mask."""
    pack = pack_of([grow([(-1, text(1100, 0), text(n, n))]) for n in (100, 70, 9, 5)])
    horizons, tokens = pack.positions - window + 1, len(pack.ids)
    torch.manual_seed(0)
    shapes = [(1, 4, tokens, size), (1, 2, tokens, size), (1, 2, tokens, value_size), (4,)]
    inputs = [torch.randn(shape, device=device).requires_grad_() for shape in shapes[: 3 + has_sinks]]
    query, key, value = inputs[:3]
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores.masked_fill(~torch.tensor(whole_mask(pack, horizons), device=device), -torch.inf)
    if has_sinks:
        scores = torch.cat([scores, inputs[3][:, None, None].expand(1, 4, tokens, 1)], -1)
    expected = (scores.softmax(-1)[..., :tokens] @ value.repeat_interleave(2, 1)).transpose(1, 2)
    terms = {"scale": 0.3, "softcap": softcap, "sinks": inputs[3] if has_sinks else None}
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        visibility = Visibility(pack, horizons, torch.device(device))
        found = tiled_attention(query, key, value, visibility, kernels.fused_kernels(name), **terms).float()
    weights = torch.randn_like(expected)
    results = ([output.detach(), *torch.autograd.grad(output, inputs, weights)] for output in (found, expected))
    return [distance(*pair) for pair in zip(*results, strict=True)]


VARIANTS = [{}, {"window": 300, "has_sinks": True}, {"softcap": 1.5}, {"size": 24}]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_a_kernel_gives_the_output_and_gradients_of_one_softmax(name, variant):
    assert max(kernel_errors(name, "cpu", torch.float32, **variant)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [*VARIANTS, {"size": 256, "value_size": 256}, {"size": 512}], ids=str)
@pytest.mark.parametrize("name", ["sdpa", "eager", *FLASH_MODULES])
def test_a_kernel_on_cuda_is_close_to_one_softmax(name, variant):
    if name in FLASH_MODULES:
        pytest.importorskip(FLASH_MODULES[name])
        if variant.get("size") == 512:
            pytest.skip("such heads are refused")
    assert max(kernel_errors(name, "cuda", torch.bfloat16, **variant)) < 0.06
    check_kernels(name, make_family("gemma2" if "softcap" in variant else "llama").config, torch.device("cuda"))


@pytest.mark.parametrize("kernel", [kernels.FlashSdpa(), kernels.EfficientSdpa()], ids=lambda k: type(k).__name__)
def test_the_calls_of_torchs_cuda_kernels_fit_their_signatures_and_shapes(kernel):
    query, key = (torch.empty(1, *shape, 16, dtype=torch.bfloat16, device="meta") for shape in ((4, 70), (2, 50)))
    visible = torch.empty(70, 50, dtype=torch.bool, device="meta")
    tile = kernels.Operands(query, key, key, visible, False, 0.3, None)
    output, lse, state = kernel.forward(tile)
    assert (output.shape, lse.shape) == (query.shape, query.shape[:3])
    assert [part.shape for part in kernel.backward(tile, output, lse, output, state)] == [t.shape for t in tile[:3]]


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_family_computes_a_tree_in_one_pass_with_the_log_probabilities_and_gradient_of_each_call(family, tmp_path):
    plain = load_plainly(save_family(family, tmp_path))
    expected = torch.cat([per_call_log_probs(plain, rollout.calls) for rollout in BRANCHED])
    (expected * (weights := torch.randn_like(expected))).sum().backward()
    policy = Policy(sampler_model(tmp_path), RolloutSettings(temperature=TEMPERATURE), 400)
    policy.recompute_activations(all_of_them=family in QUICK)
    samples = [rollout.sample() for rollout in BRANCHED]
    [pack] = policy.packs([samples])
    by_sample = evaluate_samples(lambda pack: policy(pack)[0], [pack])
    found = torch.cat([by_sample[sample] for sample in samples])
    (found * weights).sum().backward()
    assert torch.allclose(found, expected, atol=2e-4)
    assert distance(*(flat(p.grad for p in m.parameters() if p.grad is not None) for m in (policy.model, plain))) < 2e-4


def test_a_mixer_never_gets_more_tokens_than_the_pack_has():
    model, sizes = make_family("lfm2"), []
    policy = Policy(model, RolloutSettings(), 4096)
    model.model.layers[0].conv.in_proj.register_forward_hook(lambda _, x, y: sizes.append(y.shape[:2].numel()))
    [pack] = policy.packs([[grow([(-1, text(300, 0), text(50, n))]).sample() for n in range(8)]])
    policy.evaluate(pack)
    assert max(sizes) <= len(pack.ids) == 300 + 8 * 49


def test_a_model_with_very_few_tokens_shares_its_prompts():
    assert Policy(make_family("llama", vocab_size=10), RolloutSettings(), 4096).shares_prompts


def test_a_window_that_only_the_models_mask_knows_keeps_longer_paths_out_of_packs(monkeypatch):
    model = make_family("mistral", sliding_window=7)

    attend = AttentionPlan.attend
    monkeypatch.setattr(AttentionPlan, "attend", lambda *given: attend(*given[:-1], {"scaling": given[-1]["scaling"]}))
    monkeypatch.setattr("trainer.engine.forward.trial._found", {})
    policy = Policy(model, RolloutSettings(), 4096)
    for length, passes in ((5, 1), (6, 2)):
        group = [grow([(-1, text(3, 0), text(length, n))]).sample() for n in range(2)]
        assert len(list(policy.packs([group]))) == passes


@pytest.mark.parametrize(
    ("family", "changes", "name", "devices", "message"),
    [
        ("gemma2", {}, "sdpa", [], "sdpa would leave out the soft cap"),
        ("llama", {}, "flash_attention_2", [0], "flash_attention_2 is not installed. Run `pip install"),
        ("llama", {}, "flash_attention_3", ["cpu"], "needs a CUDA GPU"),
        ("gemma4", {"global_head_dim": 512}, "flash_attention_2", [], "has heads of 512"),
    ],
)
def test_a_kernel_that_is_missing_or_wrong_for_the_model_is_refused(
    family, changes, name, devices, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("infra.models.forward.attention.find_spec", lambda name: None)
    sizes = FAMILIES[family] | ({"text_config": FAMILIES[family]["text_config"] | changes} if changes else {})
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"model.attention: .*{message}"):
        check_attention(name, Pretrained(str(tmp_path)), devices)
    check_attention("auto", Pretrained(str(tmp_path)), devices)


def test_a_kernel_that_is_wrong_on_the_device_stops_the_start(monkeypatch):
    config, backward = make_family("llama").config, kernels.CpuSdpa.backward
    assert head_sizes(config) == {32}
    check_kernels("auto", config, CPU)
    monkeypatch.setattr(kernels.CpuSdpa, "backward", lambda *given: [part * 1.1 for part in backward(*given)])
    with pytest.raises(InputError, match=r"auto gives wrong results on cpu.*Set model.attention to eager"):
        check_kernels("auto", config, CPU)
    check_kernels("eager", config, CPU)
    with pytest.raises(InputError, match="flash_attention_2 needs a CUDA GPU"):
        check_kernels("flash_attention_2", config, CPU)


@pytest.mark.parametrize(("family", "name", "used"), [("llama", "eager", "eager"), ("gpt_oss", "sdpa", "eager")])
def test_the_sampler_takes_the_kernel_unless_it_would_lose_the_models_sinks(family, name, used):
    use_attention(model := make_family(family), name)
    assert model.config._attn_implementation == used
