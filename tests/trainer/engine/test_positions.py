"""Models whose position embedding depends on the length: no sequence may feel its neighbours."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from infra.models.chat import PromptEncoder
from infra.models.pretrained import Pretrained
from infra.models.vllm_flags import model_flags
from infra.settings.schema import RolloutSettings
from reward_workers.models.local import LocalModel
from rewardstream import Sample
from tests.support.families import LONGROPE, load_plainly, save_family
from tests.support.models import make_tokenizer
from tests.support.training import Training, assert_sampled_from, sampled, sampler_model

SHORT, CROSSING, LONG = (
    tuple(6 + n % 20 for n in range(start, start + size)) for start, size in enumerate((3, 18, 30))
)


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    return save_family("phi3", tmp_path_factory.mktemp("longrope"), **LONGROPE)


def test_by_default_a_run_stays_within_longropes_original_context(longrope, tmp_path):
    assert PromptEncoder(str(longrope), RolloutSettings()).context == 20
    assert model_flags(Pretrained(str(longrope)), RolloutSettings(), None) == ["--max-model-len", "20"]
    groups = sampled(sampler_model(longrope), [SHORT, LONG[:14]])
    assert max(len(sequence.ids) for group in groups for sequence in group) == 20
    assert_sampled_from(load_plainly(longrope), groups)
    assert Training(longrope, tmp_path).gap(groups) < 1e-4


def test_with_a_longer_context_every_sequence_gets_the_long_factors(longrope, tmp_path):
    rope = LONGROPE["rope_parameters"]
    always_long = LONGROPE | {"rope_parameters": rope | {"short_factor": rope["long_factor"]}}
    expected = load_plainly(save_family("phi3", tmp_path / "long", **always_long))
    assert PromptEncoder(str(longrope), RolloutSettings(max_length=40)).context == 40
    training = Training(longrope, tmp_path, {"max_length": 40})
    for prompts in ([SHORT], [CROSSING], [SHORT, CROSSING, LONG]):
        assert_sampled_from(expected, groups := sampled(sampler_model(longrope), prompts, max_length=40))
        assert training.gap(groups) < 1e-4
    training.state.save_final(tmp_path / "final")
    assert_sampled_from(load_plainly(tmp_path / "final"), groups[2:])


def test_dynamic_rope_scaling_never_starts_within_the_context(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    folder = save_family("llama", tmp_path, rope_parameters=rope, max_position_embeddings=36)
    assert PromptEncoder(str(folder), RolloutSettings(max_length=100)).context == 36
    groups = sampled(sampler_model(folder), [SHORT, LONG])
    assert max(len(sequence.ids) for group in groups for sequence in group) == 36
    assert_sampled_from(load_plainly(folder), groups)
    assert Training(folder, tmp_path).gap(groups) < 1e-4


def test_a_reward_model_with_longrope_gives_each_sample_the_score_that_it_has_alone(longrope, tmp_path):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(longrope, num_labels=1).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    model = LocalModel(str(tmp_path), input="response")
    samples = [Sample(response=("abcdefg1" * 3)[:length]) for length in (19, 20, 21, 22)]
    alone = [model([sample])[0]["score"] for sample in samples]
    assert [result["score"] for result in model(samples)] == pytest.approx(alone, abs=1e-5)
