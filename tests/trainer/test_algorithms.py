"""Each formula against numbers worked out from its paper, and the whole step against sequences run one by one."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from infra.errors import InputError, RunError
from infra.messages.tokens import Tokens
from tests.support.files import write_code
from tests.support.learning import (
    LENGTHS,
    REWARDS,
    TEMPERATURE,
    batch_of,
    compute_in_bf16,
    distance,
    flat,
    gradients_of,
    make_groups,
    make_learner,
    settings_with,
    update,
)
from tests.support.models import make_model
from trainer.algorithms.advantages.dr_grpo import dr_grpo
from trainer.algorithms.advantages.grpo import grpo
from trainer.algorithms.advantages.rloo import rloo
from trainer.algorithms.kl import kl_estimate
from trainer.algorithms.loading import Advantage, Loss
from trainer.algorithms.losses.clipped import clipped
from trainer.algorithms.losses.decoupled import decoupled
from trainer.algorithms.losses.gspo import gspo
from trainer.algorithms.schedule import learning_rate
from trainer.batches.groups import ScoredTrajectory
from trainer.batches.position import Position
from trainer.batches.selection import choose_batch, is_droppable
from trainer.engine.forward.policy import Policy


def logs(*probabilities):
    return torch.tensor(probabilities, dtype=torch.float64).log()


def test_advantages():
    rewards = [1.0, 0.0, 0.0, 3.0]  # the mean is 1, and the squared distances add up to 6
    assert dr_grpo(rewards) == [0, -1, -1, 2]
    assert grpo(rewards) == pytest.approx([0, -(2**-0.5), -(2**-0.5), 2**0.5], rel=1e-5)
    assert rloo(rewards) == pytest.approx([1 - 3 / 3, 0 - 4 / 3, 0 - 4 / 3, 3 - 1 / 3])
    assert all(f([0.1] * 7) == [0] * 7 for f in (grpo, dr_grpo, rloo))


def test_dapo_clips_at_separate_bounds_and_only_where_that_is_pessimistic():
    new, sampler = logs(0.1, 0.25, 0.3), logs(0.2, 0.2, 0.2)  # the ratios are 0.5, 1.25 and 1.5
    assert clipped(new, sampler, torch.tensor(2.0), 0.2, 0.28).tolist() == pytest.approx([-1.0, -2.5, -2.56])
    assert clipped(new, sampler, torch.tensor(-2.0), 0.2, 0.28).tolist() == pytest.approx([1.6, 2.5, 3.0])


def test_gspo_has_one_ratio_for_the_sample():
    new, sampler = logs(0.1, 0.484).requires_grad_(), logs(0.2, 0.2)  # the ratios' product is 1.21
    loss = gspo(new, sampler, sampler, torch.tensor(2.0), 0.2, 0.2)
    assert loss.item() == pytest.approx(-2.2)
    assert torch.autograd.grad(loss.mean(), new)[0].tolist() == pytest.approx([-1.1, -1.1])
    assert gspo(new, sampler, sampler, torch.tensor(2.0)).item() == pytest.approx(-2.0008)


@pytest.mark.parametrize(("sampler", "weight"), [((0.2, 0.2), 1.1), ((0.01, 0.01), 2.0)])
def test_gspo_weighs_a_sample_by_its_truncated_ratio_to_the_sampler_and_does_not_clip_that(sampler, weight):
    new = logs(0.1, 0.484).requires_grad_()
    loss = gspo(new, logs(*sampler), new.detach(), torch.tensor(1.0))
    assert torch.autograd.grad(loss.sum(), new)[0].tolist() == pytest.approx([-weight / 2] * 2)


@pytest.mark.parametrize("minibatches", [1, 2])
def test_rounding_to_bf16_clips_no_sample_under_gspo(monkeypatch, minibatches):
    sampler, groups = make_model().to(torch.bfloat16), make_groups(LENGTHS["short"])
    for group in groups:
        for place, (trajectory, score) in enumerate(group):
            tokens = Tokens.unpack(trajectory.tokens)
            drawn = Tokens(tokens.ids, tokens.mask, log_probs(sampler, tokens).detach().numpy())
            group[place] = ScoredTrajectory(replace(trajectory, tokens=drawn.pack()), score)
    learner = make_learner(make_model())
    compute_in_bf16(monkeypatch)
    metrics = update(learner, groups, rate=0, loss="gspo", minibatches=minibatches).metrics
    assert metrics["log_prob_gap"] > 10 * 4e-4, "rounding is far wider than the bounds"
    assert metrics["clip_fraction"] == 0 and metrics["grad_norm"] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["clipped", "gspo", "decoupled"])
def test_the_dual_clip_bounds_the_loss_of_a_negative_advantage(name, dtype):
    def loss_and_slope(log_ratio, **kwargs):
        new, old = torch.tensor([log_ratio - 9.0], dtype=dtype, requires_grad=True), torch.tensor([-9.0], dtype=dtype)
        loss = Loss(settings_with(loss=name, loss_kwargs=kwargs))(new, old, old, -torch.ones(1), -1.0)
        return pytest.approx([loss.item(), torch.autograd.grad(loss.sum(), new)[0].item()], rel=1e-2)

    assert loss_and_slope(0, clip_low=0) == [1, 1]
    assert loss_and_slope(1) == [math.e, math.e]
    assert loss_and_slope(8) == [3, 0]
    assert loss_and_slope(8, dual_clip=None) == [math.exp(8), math.exp(8)]
    with pytest.raises(InputError, match="must be above 1, or null"):
        loss_and_slope(0, dual_clip=1)


def test_the_kl_term_pulls_a_distant_token_back_with_a_bounded_slope():
    gaps = torch.tensor([-8, 0, 2, 2.31, 8, 80])
    new = (-1 - gaps).requires_grad_()
    estimate = kl_estimate(new, torch.full_like(new, -1))
    slopes = torch.autograd.grad(estimate.sum(), new)[0]
    assert slopes.tolist() == pytest.approx([1 - math.exp(-8), 0, 1 - math.exp(2), -9, -9, -9], rel=1e-5)
    assert estimate[3].item() == pytest.approx(math.exp(2.31) - 3.31, rel=1e-3), "it has no jump"


def test_the_decoupled_objective_weighs_by_the_samplers_gap_and_clips_against_the_old_policy():
    new, old, sampler = logs(0.33, 0.6), logs(0.3, 0.4), logs(0.2, 0.05)  # weights of 1.5 and 8, ratios of 1.1 and 1.5
    assert decoupled(new, sampler, old, torch.tensor(1.0)).tolist() == pytest.approx([-1.5 * 1.1, -2 * 1.2])


def test_the_kl_estimates_average_to_the_divergence():
    policy, reference = logs(0.5, 0.5), logs(0.25, 0.75)
    assert kl_estimate(policy, reference)[0].item() == pytest.approx(0.5 + math.log(2) - 1)
    assert kl_estimate(policy, reference).mean().item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))


def test_schedules():
    def rates(**changes):
        return [learning_rate(step, settings_with(steps=6, learning_rate=8, **changes)) for step in range(1, 7)]

    assert rates() == [8] * 6
    assert rates(warmup_steps=2, schedule="linear") == [4, 8, 8, 6, 4, 2]
    assert rates(warmup_steps=3, schedule="cosine") == pytest.approx([8 / 3, 16 / 3, 8, 8, 6, 2])


def log_probs(model, sequence):
    ids = torch.tensor(sequence.ids, dtype=torch.long)
    every = (model(ids[None]).logits[0, :-1].float() / TEMPERATURE).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return every[torch.tensor(sequence.mask[1:])]


def gradient_of(model, loss):
    return flat(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("budget", [8, 4096])
@pytest.mark.parametrize("average", ["tokens", "samples", "constant"])
def test_the_step_averages_as_asked_with_a_kl_term_on_every_sample(average, budget):
    groups, model, reference = make_groups(LENGTHS["short"]), make_model(), make_model(spread=0.1)
    options = {"average": average, "kl": 0.3, "advantage": "rloo"}
    samples, terms, divergences, clips = [s for group in batch_of(groups, **options) for s in group], [], [], 0
    assert len(samples) == 15
    for sequence in samples:
        new, advantage = log_probs(model, sequence), sequence.advantages[0]
        ratio, back = (new - torch.tensor(sequence.log_probs)).exp(), (log_probs(reference, sequence) - new).exp()
        divergences.append(torch.where(back < 10, back, 10 + 10 * (back / 10).log()) - back.log() - 1)
        clips += int((ratio > 1.2 if advantage > 0 else (ratio < 0.8) | (ratio > 3)).sum()) * (advantage != 0)
        terms.append(
            -advantage * (ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(0.8, 3)) + 0.3 * divergences[-1]
        )
    expected = {
        "tokens": torch.cat(terms).mean(),
        "samples": torch.stack([term.mean() for term in terms]).mean(),
        "constant": torch.cat(terms).sum() / (15 * 10),
    }[average]
    learner = make_learner(make_model(), budget)
    frozen = Policy(reference, learner.policy._rollout, budget)
    (_, metrics), [gradient] = gradients_of(learner, groups, reference=frozen.evaluate, **options)
    assert distance(gradient, gradient_of(model, expected)) < 1e-4
    wanted = [expected.item(), torch.cat(divergences).mean().item(), clips / len(torch.cat(terms))]
    assert [metrics[key] for key in ("loss", "kl", "clip_fraction")] == pytest.approx(wanted, rel=1e-4) and clips


def test_several_optimizer_steps_weigh_tokens_alike_and_clip_against_the_steps_start():
    groups, model, learner = make_groups(LENGTHS["short"]), make_model(), make_learner(make_model())
    (_, metrics), gradients = gradients_of(
        learner, groups, loss="decoupled", minibatches=2, passes=2, max_grad_norm=0.5
    )
    batch, old, optimizer = (
        batch_of(groups),
        copy.deepcopy(model),
        torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0),
    )
    tokens = sum(sample.sampled_length for group in batch for sample in group)
    with_signal = [group for group in batch if any(sample.advantages.any() for sample in group)]
    for found, part in zip(gradients, [with_signal[0::2], with_signal[1::2]] * 2, strict=True):
        for sequence in (sample for group in part for sample in group):
            before, advantage = log_probs(old, sequence).detach(), sequence.advantages[0]
            ratio, weight = (
                (log_probs(model, sequence) - before).exp(),
                (before - torch.tensor(sequence.log_probs)).exp(),
            )
            bounded = ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(0.8, 3)
            (-(weight.clamp(max=2) * advantage * bounded).sum() / (tokens / 2)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert distance(found, flat(parameter.grad for parameter in model.parameters())) < 2e-2
        optimizer.step()
        optimizer.zero_grad()
    assert metrics["updates/made"] == 4 and metrics["clip_fraction"] > 0 and metrics["grad_norm"] > 0.5


def test_a_truncated_reply_is_in_the_baseline_and_not_in_the_loss():
    batch = batch_of(make_groups([1, 2, 9], [[0.0, 0.0, 3.0]]), advantage="dr_grpo", mask_truncated=True)
    assert [[sample.advantages.tolist() for sample in group] for group in batch] == [[[-1], [-1, -1]]]


def test_dynamic_sampling_drops_uniform_groups_up_to_its_limit_and_never_failed_ones():
    groups = make_groups(LENGTHS["short"], REWARDS * 3)
    finished = {number: is_droppable(group, settings_with(max_dropped=1)) for number, group in enumerate(groups, 100)}
    for most, dropped in ((0, []), (2, [101, 106]), (9, [101, 106, 111])):
        choice = choose_batch(Position(100), 0, finished, settings_with(groups_per_step=12, max_dropped=most))
        assert choice.dropped == dropped and choice.is_ready
        assert sorted(choice.kept + dropped) == list(range(100, 112 + len(dropped)))


def test_a_users_own_take_the_same_door(tmp_path):
    code = """
        def best_only(rewards):
            return [float(reward == max(rewards)) for reward in rewards]

        def reinforce(log_probs, advantage, scale):
            return -scale * advantage * log_probs

        def not_a_number(rewards):
            return [float("nan") if len(rewards) > 2 else 0] * len(rewards)

        def too_short(log_probs):
            return log_probs[1:]
    """
    file = write_code(tmp_path / "mine.py", code)
    options = {"advantage": f"{file}:best_only", "loss": f"{file}:reinforce", "loss_kwargs": {"scale": 3}}
    groups = make_groups([1, 2], [[0.0, 1.0]])
    [[_, best]] = batch_of(groups, **options)
    found = update(make_learner(make_model()), groups, **options).metrics["loss"]
    assert found == pytest.approx(-log_probs(make_model(), best).sum().item(), rel=1e-4)
    with pytest.raises(RunError, match="not one finite number each"):
        Advantage(settings_with(advantage=f"{file}:not_a_number"))([1, 2, 3])
    for changes, message in [
        ({"loss": f"{file}:too_short"}, "the shape of log_probs"),
        ({"loss": "gpso"}, r"trainer.loss: .* not a built-in \(clipped, decoupled, gspo\)"),
        ({"loss_kwargs": {"clip": 0.1}}, "unexpected keyword argument 'clip'"),
    ]:
        with pytest.raises(InputError, match=message):
            Loss(settings_with(**changes))
