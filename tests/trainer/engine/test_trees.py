"""Learning from trees of tokens, against one plain forward pass for each call."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, BloomConfig

from infra.settings.schema import RolloutSettings
from tests.agent_workers.test_generation import reference_log_probs
from tests.support.gradients import per_call_log_probs, trainer_and_plain_gradients
from tests.support.learning import distance, make_learner, record_gradients, settings_with
from tests.support.models import make_model
from tests.trainer.trees import COUPLED, MIXED, SHORT, groups, grow, text
from trainer.algorithms.loading import Loss
from trainer.engine.forward.attention.tiles import tiles_of
from trainer.engine.forward.pack import evaluate_samples
from trainer.engine.forward.packing import shared_packs
from trainer.engine.forward.policy import Policy
from trainer.engine.objective import Objective

model_of = functools.cache(make_model)
BUDGETS = st.sampled_from([1, 12, 600, 4096])
FORKED = [
    grow([(-1, text(9, 0), text(4, 1)), (5, text(3, 2), text(5, 3)), (-1, text(7, 4), text(3, 5))], 1.0),
    grow([(-1, text(9, 0), text(6, 6)), (8, [], text(6, 6)), (11, text(2, 7), text(2, 8))], -0.5),
]


def undefined_on_estimates(log_probs, sampler_log_probs):
    return log_probs / (log_probs - sampler_log_probs).detach().abs().min().sign()


def log_probs_by_sample(policy, rollouts):
    samples = [rollout.sample() for rollout in rollouts]
    found = evaluate_samples(policy.evaluate, policy.packs([samples]))
    return [found[sample] for sample in samples]


def train(rollouts, budget, **changes):
    """Returns a step's metrics and gradients, and each forward pass's size with whether it had a gradient."""
    learner, passes = make_learner(make_model(), budget), []
    learner.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: passes.append((output.shape[1], output.requires_grad))
    )
    gradients, options = record_gradients(learner), settings_with(micro_batch_tokens=budget, **changes)
    result = learner.update([[rollout.sample() for rollout in rollouts]], Objective(options, Loss(options), 10), 0.01)
    return result.metrics, gradients, passes


@pytest.mark.parametrize("architecture", ["llama", "sliding-window", "convolutions"])
@settings(max_examples=15)
@given(groups(SHORT) | groups(MIXED), BUDGETS)
def test_log_probabilities_and_gradient_equal_those_of_one_pass_for_each_call(architecture, rollouts, budget):
    model, policy = model_of(architecture), make_learner(make_model(architecture), budget).policy
    for found, rollout in zip(log_probs_by_sample(policy, rollouts), rollouts, strict=True):
        assert torch.allclose(found, per_call_log_probs(model, rollout.calls), atol=2e-4)
    assert distance(*trainer_and_plain_gradients(model, rollouts, micro_batch_tokens=budget)) < 2e-4


@pytest.mark.parametrize("loss", ["clipped", "gspo", COUPLED])
@settings(max_examples=15)
@given(
    groups(SHORT),
    st.sampled_from([1, 12, 4096]),
    st.sampled_from(["llama", "convolutions"]),
    st.sampled_from([None, "tokens", "samples", "constant"]),
)
def test_a_tree_is_one_sample_to_every_loss_and_average_and_to_the_kl_penalty(
    loss, rollouts, budget, architecture, average
):
    options = {"micro_batch_tokens": budget, "loss": loss, "average": average, "kl": 0.3}
    found, expected = trainer_and_plain_gradients(
        model_of(architecture), rollouts, model_of(architecture, 0.1), **options
    )
    assert distance(found, expected) < 2e-4


def test_a_loss_that_is_not_finite_on_the_estimates_of_a_split_tree_still_gets_its_gradient():
    options = {"micro_batch_tokens": 1, "loss": f"{__name__}:undefined_on_estimates"}
    assert distance(*trainer_and_plain_gradients(make_model(), FORKED, **options)) < 1e-4


@pytest.mark.parametrize("loss", ["decoupled", "gspo", COUPLED])
def test_splitting_trees_changes_no_metric_and_no_gradient_of_a_later_pass(loss):
    (metrics, gradients, _), (split_metrics, split_gradients, _) = (
        train(FORKED, budget, loss=loss, passes=2, loss_kwargs={} if ":" in loss else {"clip_low": 0.9, "clip_high": 9})
        for budget in (4096, 1)
    )
    assert len(gradients) == 2
    assert all(distance(*pair) < 1e-3 for pair in zip(split_gradients, gradients, strict=True))
    for key in ("loss", "entropy", "clip_fraction", "log_prob_gap"):
        assert split_metrics[key] == pytest.approx(metrics[key], rel=1e-3)


@settings(max_examples=10)
@given(groups(SHORT), st.sampled_from([1, 4096]))
def test_the_repetition_penalty_sees_only_a_tokens_own_path(rollouts, budget):
    sampling, model = RolloutSettings(repetition_penalty=1.5), model_of("llama")
    for found, rollout in zip(
        log_probs_by_sample(Policy(make_model(), sampling, budget), rollouts), rollouts, strict=True
    ):
        steps = [(prompt + reply[:n], token) for prompt, reply in rollout.calls for n, token in enumerate(reply)]
        expected = [reference_log_probs(model, history, sampling)[token].item() for history, token in steps]
        assert found.tolist() == pytest.approx(expected, abs=1e-4)


@given(st.lists(groups(SHORT) | groups(MIXED), max_size=3), BUDGETS)
@pytest.mark.slow
def test_each_sampled_token_is_in_one_pack_behind_its_own_history_and_packs_are_bounded(rollouts, budget):
    batch = [{rollout.sample(): rollout for rollout in group} for group in rollouts]
    left = {
        (sample, number): history
        for group in batch
        for sample, rollout in group.items()
        for number, history in enumerate(p + reply[:n] for p, reply in rollout.calls for n in range(len(reply)))
    }
    for pack in shared_packs([list(group) for group in batch], budget):
        longest = pack.positions.max() + 1
        assert len(pack.ids) <= (budget if longest <= budget else longest * 4 / 3)
        for part in pack.samples:
            for number, history in zip(part.targets, pack.histories(part.predictors), strict=True):
                assert history.tolist() == left.pop((part.sample, number))
    assert not left


@given(groups(SHORT))
def test_a_pack_has_each_distinct_prefix_once(rollouts):
    sequences = [prompt + reply for rollout in rollouts for prompt, reply in rollout.calls]
    [pack] = shared_packs([[rollout.sample() for rollout in rollouts]], 4096)
    assert len(pack.ids) == len({tuple(ids[:length]) for ids in sequences for length in range(1, len(ids))})


def test_a_group_computes_its_prompt_and_a_sub_agents_prompt_once():
    def rollout(n):
        main, sub_agent = (-1, text(700, 0), text(30, n)), (-1, text(600, 1) + text(10, n), text(20, n))
        return grow([main, sub_agent, (729, text(5, n), text(40, n))], (-1.0) ** n)

    _, _, passes = train([rollout(n) for n in range(4)], 4096)
    assert passes == [(700 + 600 + 4 * (30 + 5 + 39 + 10 + 19), True)]


@pytest.mark.parametrize(
    ("rollouts", "budget"),
    [
        ([grow([(-1, text(6000, 0), [6]), *((300 * n + 299, [n % 6], text(20, n)) for n in range(20))])], 4096),
        ([grow([(-1, text(24_000, 0), text(1000, n))]) for n in range(8)], 4096),
    ],
    ids=["20 short branches off a trunk beyond the budget", "8 replies to a long prompt"],
)
def test_attention_costs_little_more_than_the_prefix_tree_needs(rollouts, budget):
    """A causal or masked tile counts with all its pairs."""
    [pack] = shared_packs([[rollout.sample() for rollout in rollouts]], budget)
    pairs = sum(len(pack.ids[tile.queries]) * len(pack.ids[tile.keys]) for tile in tiles_of(pack, 0 * pack.positions))
    assert 1 <= pairs / np.sum(pack.positions + 1) < 1.06


@pytest.mark.parametrize(
    ("loss", "budget", "with_gradient", "without"),
    [("clipped", 100, 5, 0), ("gspo", 100, 5, 5), ("gspo", 500, 1, 0), (COUPLED, 100, 5 + 4, 0)],
)
def test_a_large_tree_is_split_and_is_computed_twice_only_if_the_loss_needs_that(loss, budget, with_gradient, without):
    _, _, passes = train([grow([(-1, text(20, n), text(25, n)) for n in range(10)])], budget, loss=loss)
    assert max(size for size, _ in passes) <= budget
    assert [has_gradient for _, has_gradient in passes] == [False] * without + [True] * with_gradient


def test_a_model_that_cannot_be_packed_takes_one_pass_for_each_leaf():
    steps = [(-1, [6, 7], [8]), (-1, [9], [10]), (2, [11], [12]), (4, [13], [14]), (6, [15], [16])]
    policy = make_learner(
        AutoModelForCausalLM.from_config(BloomConfig(vocab_size=29, hidden_size=16, n_layer=1, n_head=2))
    ).policy
    packs = policy.packs([[grow(steps).sample()]])
    assert not policy.shares_prompts
    assert sorted(pack.ids.tolist() for pack in packs) == [[6, 7, 8, 11, 12, 15], [9, 10, 13]]
