"""Two real processes against one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from infra.errors import InputError
from infra.settings.schema import LoraSettings
from infra.weights.tensors import load_published
from tests.support.families import save_family
from tests.support.learning import distance, flat
from tests.support.models import make_model, make_tokenizer
from tests.support.parts import ROOT
from tests.trainer.engine.rank_program import SCENARIOS, run
from trainer.batches.samples import TrainingSample
from trainer.engine.lora import add_adapter
from trainer.engine.parallel.balance import assign_to_ranks, balance_metrics
from trainer.engine.parallel.environment import rank_environment
from trainer.engine.parallel.ranks import Ranks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def on_two_ranks(model, folder, *scenarios, **variables):
    command = [sys.executable, "-m", "tests.trainer.engine.rank_program", model, folder, *scenarios]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    processes = [subprocess.Popen(command, cwd=ROOT, env=variables | rank_environment(n, 2, folder)) for n in range(2)]
    try:
        assert [process.wait(500) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    return on_two_ranks(model, tmp_path_factory.mktemp("ranks"), CUDA_VISIBLE_DEVICES="")


def compare(folder, parallel, name, model, tmp_path, tolerance):
    own, one = folder / f"{parallel} {name}", run(name, "ddp", model, tmp_path, Ranks())
    two = torch.load(own / "result.pt")
    assert len(one["gradients"]) >= 2
    for found, expected in zip(two["gradients"], one["gradients"], strict=True):
        assert distance(found, expected) < tolerance
    for key in ("loss", "grad_norm", "entropy", "kl", "log_prob_gap"):
        assert two["metrics"].get(key, 0) == pytest.approx(one["metrics"].get(key, 0), rel=tolerance, abs=1e-6)
    return own, one, two


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_give_the_update_of_one_and_each_loads_the_others_checkpoint(
    results, parallel, name, model, tmp_path
):
    own, one, two = compare(results, parallel, name, model, tmp_path, 1e-3)
    if name == "one rank has nothing":
        assert two["metrics"]["global_seqlen/balanced_min"] == 0
    assert torch.equal(two["resumed"], two["weights"])
    shares = [flat(load_file(own / f"checkpoint/model-{rank}.safetensors").values()).numel() for rank in range(2)]
    assert max(shares) < 1.1 * min(shares), "each rank holds its share of a checkpoint in memory"
    alone = run(name, "ddp", model, tmp_path / "again", Ranks(), own / "checkpoint")
    finals = [
        flat(AutoModelForCausalLM.from_pretrained(f / "final").parameters())
        for f in (own, tmp_path, tmp_path / "again")
    ]
    change = finals[1] - flat(make_model().parameters())
    assert all((final - finals[1]).norm() < 0.01 * change.norm() for final in finals)
    assert distance(alone["weights"], one["weights"]) < 1e-4
    probes = [json.loads(next((f / "weights").glob("*/probe.json")).read_text())["log_probs"] for f in (own, tmp_path)]
    assert probes[0] == pytest.approx(probes[1], abs=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_two_ranks_train_a_mixture_of_experts_with_a_tower_as_one_does(tmp_path):
    """The rank that has nothing runs a single token, so most of its experts get none."""
    model, scenarios = save_family("qwen3_5_moe", tmp_path / "model"), ("one rank has nothing", "adapter")
    on_two_ranks(model, tmp_path, *scenarios, CUDA_VISIBLE_DEVICES="")
    for number, (parallel, name) in enumerate((p, name) for p in ("ddp", "fsdp") for name in scenarios):
        own, _, two = compare(tmp_path, parallel, name, model, alone := tmp_path / str(number), 1e-3)
        assert torch.equal(two["resumed"], two["weights"])
        old, found, expected = (load_file(f / "model.safetensors") for f in (model, own / "final", alone / "final"))
        assert found.keys() == old.keys()
        assert distance(*(flat(final[key] - old[key] for key in old) for final in (found, expected))) < 0.05


@pytest.mark.gpu
@pytest.mark.timeout(1200)
def test_two_gpus_give_the_update_of_one(model, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    on_two_ranks(model, tmp_path)
    for number, (parallel, name) in enumerate((p, name) for p in ("ddp", "fsdp") for name in SCENARIOS):
        compare(tmp_path, parallel, name, model, tmp_path / str(number), 0.2)


def test_only_the_adapter_is_published_and_the_final_model_has_it_merged(model, tmp_path):
    result = run("adapter", "ddp", model, tmp_path, Ranks())
    [published] = (tmp_path / "weights").glob("*/*.safetensors")
    assert all(
        ".lora_" in key for key in [*load_file(published), *load_file(tmp_path / "checkpoint/model-0.safetensors")]
    )
    assert result["metrics"]["kl"] > 0
    ids, sampler = torch.tensor([[1, 9, 8, 7]]), make_model()
    load_published(sampler, tmp_path / "final/adapter")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "final")(ids).logits
    assert torch.allclose(merged, sampler(ids).logits, atol=1e-4)
    assert not torch.allclose(merged, make_model()(ids).logits, atol=1e-2)


def test_a_learner_goes_on_from_a_checkpoint_exactly_as_it_would_have(model, tmp_path):
    first = run("kl and minibatches", "ddp", model, tmp_path, Ranks())
    second = run("kl and minibatches", "ddp", model, tmp_path / "again", Ranks(), tmp_path / "checkpoint")
    assert distance(second["weights"], first["weights"]) < 1e-7


@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=5), max_size=9), st.integers(1, 4))
def test_each_sample_goes_to_one_rank_and_shares_differ_by_one_part_at_most(lengths, ranks):
    groups = [[TrainingSample.made_up([1] * 3, [token] * n) for token, n in enumerate(group)] for group in lengths]
    shares = assign_to_ranks(groups, ranks, 400)
    parts = [part for own in shares.groups for part in own]
    assert sorted(id(s) for part in parts for s in part) == sorted(id(s) for group in groups for s in group)
    sizes = [[3 + sum(len(s.ids) - 4 for s in part) for part in own] for own in shares.groups]
    assert shares.tokens == [sum(own) for own in sizes] and sum(shares.unbalanced_tokens) == sum(shares.tokens)
    assert max(shares.tokens) - min(shares.tokens) <= max((size for own in sizes for size in own), default=0)


def test_balancing_is_logged():
    groups = [[TrainingSample.made_up([1], [2] * n)] for n in (50, 40, 10, 20)]
    found = {key.partition("/")[2]: value for key, value in balance_metrics([assign_to_ranks(groups, 2, 4096)]).items()}
    assert found == {"min": 30, "max": 90, "minmax_diff": 60, "balanced_min": 60, "balanced_max": 60}


def test_mistakes_in_the_adapters_modules_are_named():
    add_adapter(model := make_model(), LoraSettings(modules="all-linear"), 0)
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * 7 * 2
    for module, message in (("vproj", "has no module 'vproj'"), ("lm_head", "shares its weights")):
        with pytest.raises(InputError, match=message):
            add_adapter(make_model(), LoraSettings(modules=["q_proj", module]), 0)
