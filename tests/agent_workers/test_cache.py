"""Sampling long replies, for which the cache has spare room."""

import pytest

from agent_workers.backends.sampler import Sampler
from agent_workers.generation import GenerationRequest
from infra.messages.tokens import Tokens
from infra.settings.schema import RolloutSettings
from tests.support.families import FAMILIES, make_family
from tests.support.models import make_tokenizer
from tests.support.training import PROMPTS, assert_sampled_from


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "llama" else pytest.mark.slow) for name in FAMILIES]
)
def test_replies_that_outgrow_the_cache_and_end_at_different_times_have_the_models_log_probabilities(family):
    sampler = Sampler(model := make_family(family), make_tokenizer(), RolloutSettings())
    sampler._end_ids = frozenset()
    lengths = (5, 12, 80 if family == "llama" else 20)
    requests = [GenerationRequest(PROMPTS[seed % 2], seed, length) for seed, length in enumerate(lengths)]
    done = dict(pair for ended in sampler.generate(requests) for pair in ended)
    assert [len(done[n].ids) for n in range(3)] == list(lengths)
    sequences = [Tokens.single_turn(r.prompt, done[n].ids, done[n].log_probs) for n, r in enumerate(requests)]
    assert_sampled_from(model, [sequences])
