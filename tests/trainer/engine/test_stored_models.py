"""The forms in which real checkpoints are stored: in shards, with a tied matrix twice, and quantized."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import load_plainly, make_family, save_family
from tests.support.models import make_tokenizer
from tests.support.training import Training, assert_sampled_from, sampled, sampler_model
from tests.trainer.engine.test_partial_loading import assert_ranks_have_their_rows

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tensors_in(folder):
    return {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def rewrite(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def trained_final(original, output, **settings):
    """Returns the tensors of final/, after a check that it is the trained model."""
    training = Training(original, output, **settings)
    training.step(before := sampled(sampler_model(original)))
    training.state.save_final(output / "final")
    assert training.gap(before) > 1e-2
    assert training.gap(sampled(load_plainly(output / "final"))) < 1e-4
    return tensors_in(output / "final")


def test_shards_with_fused_experts_and_a_layer_that_is_not_loaded_come_back_under_their_names(tmp_path):
    model = make_family("qwen3_5_moe").bfloat16()
    tensors = model.state_dict() | {"mtp.fc.weight": torch.ones(2)}
    model.save_pretrained(
        original := tmp_path / "model", state_dict=tensors, max_shard_size="200KB", save_original_format=False
    )
    make_tokenizer().save_pretrained(original)
    assert (original / "model.safetensors.index.json").exists()
    assert trained_final(original, tmp_path).keys() == tensors_in(original).keys()


def test_a_tied_matrix_that_was_stored_twice_is_trained_in_both_places(tmp_path):
    tensors = tensors_in(original := save_family("llama", tmp_path / "model"))
    rewrite(original, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    final = trained_final(original, tmp_path)
    assert torch.equal(final["lm_head.weight"], final["model.embed_tokens.weight"])


def test_no_untrained_copy_comes_along_from_a_checkpoint_with_other_names(tmp_path):
    tensors = tensors_in(original := save_family("gpt2", tmp_path / "model"))
    rewrite(original, {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()})
    assert trained_final(original, tmp_path).keys() == tensors.keys()


def as_mxfp4(name, weight):
    """Returns a random matrix in this format, and its stored form: two numbers a byte, and a scale for each 32."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return weight, {name: weight}
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    scales = torch.full(blocks.shape[:-1], 127 - 5, dtype=torch.uint8)
    return (_FP4[codes] / 2**5).flatten(2).mT.contiguous(), {f"{name}_blocks": blocks, f"{name}_scales": scales}


def as_fp8(name, weight):
    """Returns the nearest matrix in this format, and its stored form, which has a scale for each block of 16 x 16."""
    if "proj" not in name or "eh_proj" in name:
        return weight, {name: weight}
    small, scales = (weight * 4).to(torch.float8_e4m3fn), torch.full([size // 16 for size in weight.shape], 0.25)
    return small.float() / 4, {name: small, f"{name}_scale_inv": scales}


@pytest.mark.parametrize(
    ("family", "quantize", "config"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        ("deepseek_v3", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}),
    ],
    ids=["mxfp4", "fp8"],
)
def test_a_quantized_checkpoint_is_dequantized_and_saved_as_a_plain_one(tmp_path, family, quantize, config):
    plain, quantized = (save_family(family, tmp_path / name) for name in ("plain", "quantized"))
    forms = {name: quantize(name, weight) for name, weight in tensors_in(plain).items()}
    rewrite(plain, {name: weight for name, (weight, _) in forms.items()})
    rewrite(quantized, {k: v for _, stored in forms.values() for k, v in stored.items()}, quantization_config=config)
    assert_sampled_from(load_plainly(plain), sampled(sampler_model(quantized)))
    assert_ranks_have_their_rows(quantized)
    assert trained_final(quantized, tmp_path).keys() == {name for name in forms if "eh_proj" not in name}
    assert "quantization_config" not in json.loads((tmp_path / "final/config.json").read_text())
