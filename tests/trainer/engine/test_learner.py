"""The tuned loss and gradients against a naive version, which runs each sequence by itself."""

import pytest
import torch

from infra.models.forward.distribution import log_probs_of
from infra.settings.schema import RolloutSettings
from tests.agent_workers.test_generation import reference_log_probs
from tests.support.learning import (
    LENGTHS,
    batch_of,
    distance,
    flat,
    gradients_of,
    make_groups,
    make_learner,
    naive_loss,
    update,
)
from tests.support.models import ARCHITECTURES, VOCABULARY, make_model
from trainer.batches.samples import TrainingSample
from trainer.engine.forward import head
from trainer.engine.forward.policy import Policy


def tuned_and_naive(architecture, lengths, budget, device="cpu", spread=0.2, **changes):
    groups, naive = make_groups(LENGTHS[lengths]), make_model(architecture, spread)
    expected = naive_loss(naive, groups)
    expected.backward()
    learner = make_learner(make_model(architecture, spread), budget, device, **changes)
    update, [gradient] = gradients_of(learner, groups)
    reference = flat(p.grad for p in naive.parameters())
    return learner, update.metrics["loss"], expected.item(), distance(gradient, reference)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(
    ("architecture", "budget"), [("llama", 16), ("llama", 800), *((name, 4096) for name in ARCHITECTURES)]
)
def test_loss_and_gradients_equal_the_naive_ones(architecture, lengths, budget):
    learner, loss, expected, gradient_error = tuned_and_naive(architecture, lengths, budget)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert gradient_error < 1e-4
    assert learner.policy.shares_prompts


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", LENGTHS)
def test_bf16_on_cuda_is_close_to_the_naive_gradient_and_keeps_fp32_weights(lengths):
    learner, loss, expected, gradient_error = tuned_and_naive("llama", lengths, 4096, "cuda", spread=0.05)
    assert loss == pytest.approx(expected, rel=0.05)
    assert gradient_error < 0.1
    assert (learner.policy.model.device.type, learner.policy.model.dtype) == ("cuda", torch.float32)


def test_a_failed_sample_is_out_of_the_baseline_and_equal_rewards_count_only_in_the_mean():
    batch = batch_of(make_groups([4] * 4, [[1.0, None, 0.0, 1.0], [0.1] * 4, [None] * 4, [5.0, None, None, None]]))
    with_signal, without = ([sample.advantages.tolist() for sample in group] for group in batch)
    assert with_signal == [pytest.approx([value] * 3, rel=1e-5) for value in (3**-0.5, -2 * 3**-0.5, 3**-0.5)]
    assert without == [[0, 0, 0]] * 4


def test_a_sample_without_a_reward_adds_no_gradient():
    [group] = make_groups([4] * 4, [[1.0, None, 0.0, 1.0]])
    [kept] = batch_of([group], advantage="dr_grpo")
    assert [sample.advantages[0] for sample in kept] == pytest.approx([1 - 2 / 3, 0 - 2 / 3, 1 - 2 / 3])
    (_, [with_it]), (_, [without]) = (
        gradients_of(make_learner(make_model()), [samples]) for samples in (group, [group[0], *group[2:]])
    )
    assert distance(with_it, without) < 1e-6


def test_only_what_is_needed_is_computed():
    learner, shapes = make_learner(make_model()), []
    for module in (learner.policy.model.get_input_embeddings(), learner.policy.model.get_output_embeddings()):
        module.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[-2]))
    assert not update(learner, make_groups([4] * 4, [[1.0] * 4])).changed
    assert shapes == []
    for length in (3, 400):
        group = [TrainingSample.made_up([1] * 20, [first] * length) for first in (6, 7, 8)]
        [pack] = learner.policy.packs([group])
        learner.policy(pack)
        assert shapes[-2:] == [20 + 3 * (length - 1), 1 + 3 * (length - 1)]


def test_memory_grows_with_the_length_of_responses_and_not_its_square():
    policy = make_learner(make_model(), budget=100_000).policy

    def bytes_kept_for_backward(length, prompt=50, responses=2):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        replies = [[6 + n % 8, 6 + n // 8] + [6] * (length - 2) for n in range(responses)]
        [pack] = policy.packs([[TrainingSample.made_up([1] * prompt, r) for r in replies]])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy(pack)
        return sum(sizes.values())

    assert 3 < bytes_kept_for_backward(4000) / bytes_kept_for_backward(1000) < 4.2
    assert bytes_kept_for_backward(9, prompt=3000, responses=64) < 1.2 * bytes_kept_for_backward(1730)


def test_a_token_that_has_fallen_out_of_the_top_k_keeps_a_finite_log_probability():
    logits = torch.tensor([[4.0, 3.0, 2.0, 1.0]]).log()
    log_probs = log_probs_of(logits, torch.tensor([0, 0]), torch.tensor([1, 3]), RolloutSettings(top_k=2))
    assert log_probs.exp().tolist() == pytest.approx([3 / 7, 1 / 8])


def test_a_gradient_that_is_not_finite_is_skipped_and_reported():
    learner = make_learner(make_model())
    before = flat(learner.trained.values())
    learner.policy.model.get_input_embeddings().weight.register_hook(lambda gradient: gradient * float("inf"))
    changed, metrics = update(learner, make_groups(LENGTHS["short"]))
    assert (changed, metrics["grad_norm"], metrics["updates/skipped"], metrics["updates/made"]) == (False, None, 1, 0)
    assert torch.equal(flat(learner.trained.values()), before)


@pytest.mark.parametrize("architecture", ["llama", "soft-capped"])
def test_chunks_of_logits_and_recomputed_layers_give_the_same_gradient(architecture, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 50 * VOCABULARY)
    learner, loss, expected, gradient_error = tuned_and_naive(architecture, "long", 4096, recompute=True)
    assert learner.policy._has_plain_head
    assert loss == pytest.approx(expected, rel=1e-4) and gradient_error < 1e-4


def test_logits_are_never_all_kept_and_recomputing_keeps_less(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 50 * VOCABULARY)

    def kept(**options):
        policy, shapes = make_learner(make_model(), **options).policy, []
        [pack] = policy.packs([[TrainingSample.made_up([1] * 5, [6] * 1000)]])
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda tensor: tensor):
            policy(pack)
        return shapes

    found = [kept(recompute=recompute) for recompute in (None, False, True)]
    assert not [shape for shape in found[0] if shape and shape[-1] == VOCABULARY]
    everything, by_default, least = (sum(shape.numel() for shape in shapes) for shapes in found)
    assert least < everything / 4 < by_default < everything * 3 / 4


def test_recomputing_under_autocast_gives_the_same_gradient(monkeypatch):
    monkeypatch.setattr("trainer.engine.forward.policy.compute_dtype", lambda device: torch.bfloat16)
    (_, [expected]), *others = (
        gradients_of(make_learner(make_model(), recompute=recompute), make_groups(LENGTHS["short"]))
        for recompute in (None, False, True)
    )
    assert max(distance(gradient, expected) for _, [gradient] in others) < 1e-5


@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("qwen3", False)])
def test_only_a_tied_embedding_is_looked_up_sparsely_and_the_optimizer_gets_dense_gradients(architecture, tied):
    learner, layouts = make_learner(make_model(architecture)), set()
    learner.optimizer.register_step_pre_hook(lambda *_: layouts.update(p.grad.layout for p in learner.trained.values()))
    update(learner, make_groups(LENGTHS["short"]))
    assert (learner.policy.model.get_input_embeddings().sparse, layouts) == (tied, {torch.strided})


def test_chunks_keep_each_positions_own_history_and_give_its_entropy(monkeypatch):
    model, rollout = make_model(), RolloutSettings(repetition_penalty=1.3, temperature=0.7, top_k=9)
    policy, sequences = Policy(model, rollout, 4096), batch_of(make_groups([9, 3, 8, 7]))[0]
    [pack] = policy.packs([sequences])
    at_once = policy(pack)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * VOCABULARY)
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(at_once, policy(pack), strict=True))
    first = reference_log_probs(model, sequences[0].ids[: sequences[0].prompt_length].tolist(), rollout)
    assert at_once[1][0].item() == pytest.approx(
        torch.distributions.Categorical(logits=first).entropy().item(), abs=1e-4
    )
