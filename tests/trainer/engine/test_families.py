"""Each family of docs/families.md, on a tiny checkpoint, against plain transformers."""

import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from infra.weights.tensors import load_published
from tests.support.families import FAMILIES, load_plainly, save_family
from tests.support.learning import distance
from tests.support.parts import ROOT
from tests.support.training import Training, assert_sampled_from, sampled, sampler_model

QUICK = {"qwen3_moe", "qwen3_5"}


def documented():
    """The table's rows by `model_type`, each with its cells by heading."""
    section = (ROOT / "docs/families.md").read_text().partition("## The families")[2].partition("\n## ")[0]
    headings, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", section)
    )
    cells = [dict(zip(headings, row, strict=True)) for row in rows]
    return {row["`model_type`"].strip("`"): row for row in cells}


ROWS = documented()


def rows_with(feature=""):
    names = [name for name, row in ROWS.items() if feature in row["Has"]]
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def original(request, tmp_path_factory):
    return save_family(request.param, tmp_path_factory.mktemp(request.param))


def test_the_table_lists_the_families_that_are_tested():
    assert ROWS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
@pytest.mark.parametrize("original", rows_with(), indirect=True)
def test_a_family_samples_trains_publishes_resumes_and_saves(original, lora, tmp_path):
    training, model, plain = Training(original, tmp_path, lora=lora), sampler_model(original), load_plainly(original)
    before = sampled(model)
    assert_sampled_from(plain, before)
    assert training.gap(before) < 1e-4
    assert training.policy.shares_prompts

    training.step(before)
    assert training.gap(before) > 1e-2
    load_published(model, training.publish())
    after = sampled(model)
    assert training.gap(after) < 1e-4

    training.state.save_final(final := tmp_path / "final")
    assert_sampled_from(trained := load_plainly(final), after)
    assert type(trained) is type(plain)
    old, new = (load_file(folder / "model.safetensors") for folder in (original, final))
    assert {name: t.shape for name, t in new.items()} == {name: t.shape for name, t in old.items()}
    untrained = [name for name in old if re.search("vis|multi_modal|mtp|eh_proj", name)]
    assert all(torch.equal(old[name], new[name]) for name in untrained)
    assert {path.name for path in original.iterdir()} <= {path.name for path in final.iterdir()}
    if lora is not None:
        assert_sampled_from(PeftModel.from_pretrained(plain, final / "adapter"), after)

    resumed = Training(original, tmp_path / "again", lora=lora, checkpoint=training.checkpoint())
    training.step(after)
    resumed.step(after)
    assert distance(resumed.weights(), training.weights()) < 1e-6


@pytest.mark.parametrize("original", rows_with("tower"), indirect=True)
def test_weights_for_vllm_have_the_names_of_a_checkpoint_with_a_tower(original, tmp_path):
    published = Training(original, tmp_path, {"backend": "vllm"}).publish()
    old, new = (load_file(folder / "model.safetensors") for folder in (original, published))
    assert all(torch.equal(new[name], tensor) for name, tensor in old.items() if "mtp" not in name)
    assert all(name.endswith("lm_head.weight") for name in new.keys() - old.keys())


@pytest.mark.parametrize(("original", "has_head"), [("llama", True), ("gemma2", False)], indirect=["original"])
def test_vllm_gets_a_tied_output_matrix_only_if_its_model_has_a_head(original, has_head, tmp_path):
    published = Training(original, tmp_path, {"backend": "vllm"}).publish()
    assert ("lm_head.weight" in load_file(published / "model.safetensors")) == has_head


@pytest.mark.parametrize(
    ("original", "lora"),
    [
        ("qwen3_moe", None),
        *(
            pytest.param(name, lora, marks=pytest.mark.slow)
            for name in ("qwen3_5_moe", "deepseek_v3", "gpt_oss", "nemotron_h")
            for lora in (None, {})
        ),
    ],
    indirect=["original"],
    ids=str,
)
def test_experts_train_under_bf16_autocast_as_on_cuda(original, lora, tmp_path, monkeypatch):
    for module in ("trainer.engine.forward.policy", "trainer.engine.model", "infra.weights.tensors"):
        monkeypatch.setattr(f"{module}.compute_dtype", lambda device: torch.bfloat16)
    training, model = Training(original, tmp_path, lora=lora), sampler_model(original, torch.bfloat16)
    groups, scores = sampled(model), set()
    for module in training.policy.modules():
        if type(module).__name__ in ("DeepseekV3TopkRouter", "NemotronHTopkRouter"):
            module.register_forward_hook(lambda _, inputs, outputs: scores.add(outputs[0].dtype))
    with _Products() as products:
        first = training.step(groups)
    load_published(model, training.publish())
    second = training.step(sampled(model))
    assert first["updates/made"] == 1 and max(first["log_prob_gap"], second["log_prob_gap"]) < 0.1
    assert products.dtypes == {torch.bfloat16}
    assert scores == ({torch.float32} if re.match("deepseek|nemotron", original.name) else set())


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
@pytest.mark.parametrize("original", ["qwen3_moe", "qwen3_5_moe", "deepseek_v3", "gpt_oss"], indirect=True)
def test_a_mixture_of_experts_trains_on_cuda(original, lora, tmp_path):
    training, model = Training(original, tmp_path, lora=lora), sampler_model(original, torch.bfloat16).cuda()
    for _ in range(2):
        metrics = training.step(sampled(model))
        assert metrics["updates/made"] == 1 and metrics["log_prob_gap"] < 0.15
        load_published(model, training.publish())
    training.state.save_final(tmp_path / "final")
    assert load_file(tmp_path / "final/model.safetensors").keys() == load_file(original / "model.safetensors").keys()


class _Products(TorchDispatchMode):
    """Notes the types in which the experts' grouped products are computed."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._grouped_mm.default:
            self.dtypes.add(args[1].dtype)
        return function(*args, **kwargs or {})
