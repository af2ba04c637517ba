"""Which layers get an adapter, and training that starts from an adapter's folder."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from infra.errors import InputError
from infra.models.adapters import adapter_targets
from infra.models.chat import PromptEncoder
from infra.models.loading import CPU, load_model, without_weights
from infra.models.pretrained import Pretrained
from infra.models.vllm_flags import model_flags
from infra.settings.fixed import model_identity
from infra.settings.schema import LoraSettings, RolloutSettings
from infra.weights.tensors import load_published, save_adapter
from tests.support.families import load_plainly, make_family, save_family
from tests.support.models import make_tokenizer
from tests.support.training import Training, assert_sampled_from, sampled, sampler_model
from trainer.engine.lora import checkpoint_config


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family("qwen3", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_family("deepseek_v3", tmp_path_factory.mktemp("moe"))


def adapt(model, folder, **options):
    """Returns peft's own model with a random adapter, which it has saved in the folder."""
    options = {"r": 4, "lora_alpha": 2, "target_modules": ["q_proj", "down_proj"]} | options
    adapted = get_peft_model(model, LoraConfig(**options))
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
def test_training_starts_from_an_adapter_which_is_also_the_reference(base, tmp_path, lora):
    start = adapt(load_plainly(base), folder := tmp_path / "adapter")
    training, model = Training(folder, tmp_path, lora=lora, kl=0.1), sampler_model(folder)
    load_published(model, training.publish())
    assert_sampled_from(start, before := sampled(model))
    assert training.step(before)["kl"] == pytest.approx(0, abs=1e-9)
    resumed = Training(folder, tmp_path / "again", lora=lora, kl=0.1, checkpoint=training.checkpoint())
    assert resumed.step(before)["kl"] == pytest.approx(moved := training.step(before)["kl"]) and moved > 1e-4
    load_published(model, training.publish())
    training.state.save_final(final := tmp_path / "final")
    assert_sampled_from(load_plainly(final), after := sampled(model))
    assert training.gap(after) < 1e-4
    if lora is not None:
        assert_sampled_from(load_model(str(final / "adapter"), CPU, torch.float32), after)


@pytest.mark.parametrize("option", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_beyond_plain_lora_can_be_merged_but_not_continued(base, tmp_path, option):
    start = adapt(load_plainly(base), tmp_path, **option)
    assert_sampled_from(start, sampled(model := load_model(str(tmp_path), CPU, torch.float32)))
    assert model.state_dict().keys() == make_family("qwen3").state_dict().keys()
    with pytest.raises(InputError, match=f"an adapter with {next(iter(option))}.*Merge it"):
        Training(tmp_path, tmp_path, lora={})


def test_an_adapter_of_the_text_model_alone_fits_the_model_with_its_tower(tmp_path):
    text_only = AutoModelForCausalLM.from_pretrained(save_family("qwen3_5", tmp_path / "base"))
    start = adapt(text_only, tmp_path / "adapter", target_modules="all-linear")
    assert_sampled_from(start, sampled(load_model(str(tmp_path / "adapter"), CPU, torch.float32)))


def test_an_adapter_brings_its_own_tokenizer_or_takes_its_bases(base, tmp_path):
    adapt(load_plainly(base), tmp_path, r=20)
    encoder = PromptEncoder(str(tmp_path), RolloutSettings())
    assert (encoder.context, encoder.end_ids, encoder.encode(["a"])) == (512, {0}, [[1, 6, 0, 2]])
    (tokenizer := make_tokenizer()).chat_template = "<think>{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    assert PromptEncoder(str(tmp_path), RolloutSettings()).encode(["a"]) == [[4, 6]]
    model = Pretrained(str(tmp_path))
    assert model.base == str(base)
    assert model_flags(model, RolloutSettings(), LoraSettings(rank=8)) == ["--enable-lora", "--max-lora-rank", "32"]


def test_an_adapter_that_does_not_fit_its_base_is_refused_and_is_another_model_to_a_run(base, tmp_path):
    adapt(load_plainly(base), folder := tmp_path / "adapter")
    config, identities = json.loads((folder / "adapter_config.json").read_text()), {model_identity(str(folder))}
    for other, message in (
        (tmp_path / "gone", "base_model_name_or_path in .*adapter_config.json: cannot load .* no such folder"),
        (folder, "must name the whole model"),
        (save_family("qwen3", tmp_path / "deeper", num_hidden_layers=3), "it has no weights for model.layers.2"),
        (save_family("qwen3", tmp_path / "wider", intermediate_size=96), "cannot put the adapter .* size mismatch"),
    ):
        (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(other)}))
        with pytest.raises(InputError, match=message):
            load_model(str(folder), CPU, torch.float32)
        identities.add(model_identity(str(folder)))
    assert len(identities) == 5


def test_by_default_routers_and_routed_experts_get_no_adapter(moe):
    modules, experts = adapter_targets(without_weights(Pretrained(str(moe))), [])
    layers = ["down_proj", "gate_proj", "kv_a_proj_with_mqa", "o_proj", "q_a_proj", "q_b_proj", "up_proj"]
    assert (sorted(name.rpartition(".")[2] for name in modules), experts) == (sorted(2 * layers), [])


@pytest.mark.parametrize(
    ("devices", "modules", "is_adapter"), [([], [], True), (["cpu"], [], False), ([], ["o_proj", "experts"], False)]
)
def test_vllm_gets_merged_weights_where_it_cannot_serve_the_adapter(moe, tmp_path, devices, modules, is_adapter):
    rollout, lora = {"backend": "vllm", "devices": devices}, {"modules": modules}
    flags = model_flags(Pretrained(str(moe)), RolloutSettings(**rollout), LoraSettings(**lora))
    training = Training(moe, tmp_path, rollout, lora=lora)
    training.step(before := sampled(sampler_model(moe)))
    folder = training.publish()
    assert ("--enable-lora" in flags) == (folder / "adapter_config.json").exists() == is_adapter
    if not is_adapter:
        old, new = (load_file(each / "model.safetensors") for each in (moe, folder))
        assert any(".experts." in name for name in new) == ("experts" in modules)
        save_file(old | {name: tensor.clone() for name, tensor in new.items()}, folder / "model.safetensors")
    assert training.gap(sampled(load_model(str(folder), CPU, torch.float32))) < 1e-4 < 1e-2 < training.gap(before)


def test_routed_experts_get_an_adapter_by_name(moe, tmp_path):
    training, model = Training(moe, tmp_path, lora={"modules": ["experts"]}), sampler_model(moe)
    training.step(before := sampled(model))
    assert training.gap(before) > 1e-2
    load_published(model, training.publish())
    training.state.save_final(final := tmp_path / "final")
    assert_sampled_from(load_plainly(final), after := sampled(model))
    assert_sampled_from(PeftModel.from_pretrained(load_plainly(moe), final / "adapter"), after)
    assert training.gap(after) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3_moe", {}), ("qwen3_5", {}), ("qwen3_5", None), ("gemma3", {}), ("gemma3", None)],
    ids=str,
)
def test_a_checkpoint_of_the_first_release_resumes_and_is_evaluated(family, lora, tmp_path):
    """It loaded every model as a causal language model, left the choice of layers to peft, and trained any tower."""
    old = AutoModelForCausalLM.from_pretrained(original := save_family(family, tmp_path / "model"))
    if lora is not None:
        old = adapt(old, tmp_path / "unused", r=16, lora_alpha=32, target_modules="all-linear").get_base_model()
    tensors = {name: p.detach().mul_(1.1) for name, p in old.named_parameters() if p.requires_grad}
    (checkpoint := tmp_path / "checkpoint").mkdir()
    save_file(tensors, checkpoint / "model-0.safetensors")
    if lora is not None:
        save_adapter(tensors, checkpoint_config(checkpoint, LoraSettings()), tmp_path / "exported")
    load_published(model := sampler_model(original), checkpoint if lora is None else tmp_path / "exported")
    assert_sampled_from(old, groups := sampled(model))
    (training := Training(original, tmp_path, lora=lora, checkpoint=checkpoint)).state.save_final(tmp_path / "final")
    assert training.gap(groups) < 1e-4
    assert_sampled_from(load_plainly(tmp_path / "final"), groups)
    assert load_file(tmp_path / "final/model.safetensors").keys() == load_file(original / "model.safetensors").keys()
