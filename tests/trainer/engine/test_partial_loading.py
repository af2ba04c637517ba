"""Loading only a rank's own rows of each weight, against loading the whole model."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from infra.errors import InputError
from infra.models.partial import Shard
from infra.models.pretrained import Pretrained
from infra.settings.schema import RolloutSettings
from tests.support.families import FAMILIES, make_family, save_family
from tests.support.learning import settings_with
from tests.support.training import Training, sampled, sampler_model
from trainer.engine.loading import ModelLoader
from trainer.engine.settings import EngineSettings

RANKS = 3


def assert_ranks_have_their_rows(folder, frozen_dtype=torch.float32, *, frozen=False, **changes):
    def load(shard):
        loader, trainer = ModelLoader(shard, frozen_dtype), settings_with(**changes)
        settings = EngineSettings(model=str(folder), output=folder, rollout=RolloutSettings(), trainer=trainer)
        return loader.frozen(Pretrained(str(folder))) if frozen else loader.trainable(Pretrained(str(folder)), settings)

    whole = load(None)
    for shard in (Shard(0, RANKS), Shard(RANKS - 1, RANKS)):
        model = load(shard)
        for (name, found), (own_name, expected) in zip(model.named_parameters(), whole.named_parameters(), strict=True):
            assert (name, found.dtype, found.requires_grad) == (own_name, expected.dtype, expected.requires_grad)
            chunks = expected.chunk(RANKS)  # as FSDP2 divides it
            own = chunks[shard.rank] if shard.rank < len(chunks) else expected[:0]
            assert torch.equal(found[shard.rows(len(found))], own), name
            assert ".lora_" in name or found.count_nonzero() == own.count_nonzero()
        assert all(torch.equal(*pair) for pair in zip(model.buffers(), whole.buffers(), strict=True))
        assert model.config.to_dict() == whole.config.to_dict()
        assert model.generation_config.to_diff_dict() == whole.generation_config.to_diff_dict()
        assert (model.name_or_path, model.training) == (whole.name_or_path, False)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "qwen3_moe" else pytest.mark.slow) for name in FAMILIES]
)
def test_a_rank_loads_its_own_rows_of_a_family_and_no_others(family, tmp_path):
    assert_ranks_have_their_rows(save_family(family, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rank_loads_its_rows_under_lora_and_of_an_adapter_that_is_continued_merged_or_the_reference(dtype, tmp_path):
    base, lora = save_family("qwen3_moe", tmp_path / "base"), {"modules": ["q_proj", "experts"]}
    (training := Training(base, tmp_path, lora=lora)).step(sampled(sampler_model(base)))
    training.state.save_final(tmp_path / "final")
    assert_ranks_have_their_rows(base, dtype, lora=lora)
    for options in ({"lora": {}}, {}, {"frozen": True}):
        assert_ranks_have_their_rows(tmp_path / "final/adapter", dtype, **options)


def test_weights_in_several_files_or_in_torchs_format_load_too_and_a_missing_weight_is_named(tmp_path):
    make_family("llama").save_pretrained(tmp_path / "several", max_shard_size="50KB")
    assert_ranks_have_their_rows(tmp_path / "several")
    folder = save_family("qwen2", tmp_path / "torch")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_ranks_have_their_rows(folder)
    make_family("qwen2").model.save_pretrained(tmp_path / "headless")
    with pytest.raises(InputError, match="it has no weights for lm_head"):
        ModelLoader(Shard(0, 2), torch.float32).frozen(Pretrained(str(tmp_path / "headless")))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_the_rows_of_other_ranks_take_no_memory():
    def resident():
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    whole, before = torch.ones(1).expand(8192, 8192), resident()
    partial = Shard(3, 16).partial(whole, torch.float32)
    assert partial.sum() == whole.numel() / 16
    assert resident() - before < partial.nbytes / 4
