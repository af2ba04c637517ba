"""The tuned loss and gradients against a naive version, which runs each sequence by itself."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infra.messages.tokens import Tokens
from infra.messages.types import Score, Ticket, Trajectory
from infra.models.distribution import log_probs_of
from infra.output import OutputFolder
from infra.settings.schema import RolloutSettings, TrainerSettings
from rewardstream import Sample
from tests.support.models import ARCHITECTURES, VOCABULARY, make_model
from trainer.batch import Scored, make_batch
from trainer.checkpoints import load_checkpoint, save_checkpoint
from trainer.learner import Learner
from trainer.packing import shared_packs

TEMPERATURE = 0.8
SETTINGS = TrainerSettings(steps=1, learning_rate=0.01)
REWARDS = [
    [1.0, 0.0, 0.5, 0.5],
    [1.0, 1.0, 1.0, 1.0],
    [1.0, None, 0.0, 1.0],
    [None, 3.0, None, None],
    [0.0, 2.0, 1.0, 0.0],
]
LENGTHS = {"short": [1, 2, 5, 5], "long": [700, 1, 90, 300]}


def make_groups(lengths, rewards=REWARDS):
    """Some tokens within a response are masked, as a tool's reply would be."""
    chance, groups = random.Random(0), []
    for group_rewards in rewards:
        prompt, group = [1, 2, 3] + [chance.randrange(VOCABULARY) for _ in range(chance.randrange(8))], []
        for length, reward in zip(lengths, group_rewards, strict=True):
            ids = np.array(prompt + [chance.randrange(6, 9) for _ in range(length)], dtype="<i4")
            mask = np.array([False] * len(prompt) + [n % 4 != 2 for n in range(length)])
            tokens = Tokens(ids, mask, np.array([chance.uniform(-5, -2.5) for _ in range(mask.sum())], dtype="<f4"))
            ticket = Ticket(id="x", kind="train")
            score = Score(ticket=ticket, pool="p", status="failed" if reward is None else "scored", reward=reward)
            group.append(Scored(Trajectory(ticket=ticket, sample=Sample(), tokens=tokens.pack()), score))
        groups.append(group)
    return groups


def naive_loss(model, groups):
    losses = []
    for group in groups:
        scored = [(Tokens.unpack(t.tokens), score.reward) for t, score in group if score.status == "scored"]
        rewards = np.array([reward for _, reward in scored])
        for tokens, reward in scored if len(scored) >= 2 else ():
            advantage = (reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
            ids = torch.tensor(tokens.ids, dtype=torch.long)
            every = (model(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            ratio = (every[torch.tensor(tokens.mask[1:])] - torch.tensor(tokens.log_probs)).exp()
            losses.append(-advantage * (ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(min=0.8)))
    return torch.cat(losses).mean()


def make_learner(model, budget=4096):
    return Learner(model, RolloutSettings(temperature=TEMPERATURE), budget)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def tuned_and_naive(architecture, lengths, budget, device="cpu", spread=0.2):
    groups, naive = make_groups(LENGTHS[lengths]), make_model(architecture, spread)
    expected = naive_loss(naive, groups)
    expected.backward()
    learner = make_learner(make_model(architecture, spread).to(device), budget)
    loss = learner.backward(make_batch(groups), clip=0.2)["loss"]
    gradient, reference = (flat(p.grad for p in model.parameters()) for model in (learner.model, naive))
    return learner, loss, expected.item(), float((gradient - reference).norm() / reference.norm())


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(
    ("architecture", "budget"), [("llama", 16), ("llama", 800), *((name, 4096) for name in ARCHITECTURES)]
)
def test_loss_and_gradients_equal_the_naive_ones(architecture, lengths, budget):
    learner, loss, expected, gradient_error = tuned_and_naive(architecture, lengths, budget)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert gradient_error < 1e-4
    assert learner.policy.shares_prompts == (architecture not in ("soft-capped", "convolutions"))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", LENGTHS)
def test_bf16_on_cuda_is_close_to_the_naive_gradient_and_keeps_fp32_weights(lengths):
    learner, loss, expected, gradient_error = tuned_and_naive("llama", lengths, 4096, "cuda", spread=0.05)
    assert loss == pytest.approx(expected, rel=0.05)
    assert gradient_error < 0.1
    assert (learner.policy.dtype, learner.model.dtype) == (torch.bfloat16, torch.float32)


def test_a_failed_sample_is_out_of_the_baseline_and_equal_rewards_count_only_in_the_mean():
    batch = make_batch(make_groups([4] * 4, [[1.0, None, 0.0, 1.0], [0.1] * 4, [None] * 4, [5.0, None, None, None]]))
    [group] = batch.groups
    assert [advantage for _, advantage in group] == pytest.approx([3**-0.5, -2 * 3**-0.5, 3**-0.5], rel=1e-5)
    assert (batch.samples, batch.tokens) == (7, 21)


def test_only_what_is_needed_is_computed():
    learner, shapes = make_learner(make_model()), []
    for module in (learner.model.get_input_embeddings(), learner.model.get_output_embeddings()):
        module.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape[1]))
    assert not learner.update(make_batch(make_groups([4] * 4, [[1.0] * 4])), SETTINGS).changed
    assert shapes == []
    for length in (3, 400):
        group = [Tokens.single_turn([1] * 20, [first] * length, [-1.0] * length) for first in (6, 7, 8)]
        [pack] = learner.policy.packs([group])
        learner.policy.log_probs(pack)
        assert shapes[-2:] == [20 + 3 * (length - 1), 1 + 3 * (length - 1)]


def test_memory_grows_with_the_length_of_responses_and_not_its_square():
    policy = make_learner(make_model(), budget=100_000).policy

    def bytes_kept_for_backward(length):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        [pack] = policy.packs([[Tokens.single_turn([1] * 50, [first] * length, [-1.0] * length) for first in (6, 7)]])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy.log_probs(pack)
        return sum(sizes.values())

    assert 3 < bytes_kept_for_backward(4000) / bytes_kept_for_backward(1000) < 4.2


IDS = st.lists(st.integers(0, 2), min_size=1, max_size=4) | st.integers(100, 600).map(lambda n: [1] * n)


@given(st.lists(st.tuples(IDS, st.lists(IDS, min_size=1, max_size=4)), max_size=4), st.sampled_from([5, 600, 4096]))
def test_each_sampled_token_is_predicted_from_exactly_its_own_history(shapes, budget):
    groups = [[Tokens.single_turn(prompt, r, [0.0] * len(r)) for r in responses] for prompt, responses in shapes]
    packs = list(shared_packs(groups, budget))
    assert [id(s) for pack in packs for s in pack.sequences] == [id(s) for group in groups for s in group]
    for pack in packs:
        assert len(pack.ids) <= max(budget, *(len(s.ids) for s in pack.sequences))
        starts, sees = np.cumsum([0, *(block.size for block in pack.blocks)]), []
        for block, start in zip(pack.blocks, starts, strict=False):
            before = range(0) if block.behind is None else range(starts[block.behind], starts[block.behind + 1])
            keys = np.array([*before, *range(start, start + block.size)])
            sees += [
                keys[: len(before) + n + 1] if block.mask is None else keys[block.mask[n]] for n in range(block.size)
            ]
        ids, positions = np.array(pack.ids), np.array(pack.positions)
        for sequence, predictors in zip(pack.sequences, pack.predictors, strict=True):
            for position, place in zip(np.flatnonzero(sequence.mask), predictors, strict=True):
                assert np.array_equal(ids[sees[place]], sequence.ids[:position])
                assert np.array_equal(positions[sees[place]], np.arange(position))


def test_a_token_that_has_fallen_out_of_the_top_k_keeps_a_finite_log_probability():
    logits = torch.tensor([[4.0, 3.0, 2.0, 1.0]]).log()
    log_probs = log_probs_of(logits, torch.tensor([0, 0]), torch.tensor([1, 3]), RolloutSettings(top_k=2))
    assert log_probs.exp().tolist() == pytest.approx([3 / 7, 1 / 8])


def test_a_gradient_that_is_not_finite_changes_nothing():
    learner = make_learner(make_model())
    before = flat(learner.model.parameters())
    learner.model.get_input_embeddings().weight.register_hook(lambda gradient: gradient * float("inf"))
    assert learner.update(make_batch(make_groups(LENGTHS["short"])), SETTINGS) == (False, {"grad_norm": None})
    assert torch.equal(flat(learner.model.parameters()), before)


def test_a_learner_goes_on_from_a_checkpoint_exactly_as_it_would_have(tmp_path):
    batch, output = make_batch(make_groups(LENGTHS["short"])), OutputFolder(tmp_path)
    first, second = make_learner(make_model()), make_learner(make_model())
    for step in (1, 2):
        first.update(batch, SETTINGS)
        save_checkpoint(first, output, step)
    [folder] = output.checkpoints.iterdir()
    load_checkpoint(second, folder)
    first.update(batch, SETTINGS)
    second.update(batch, SETTINGS)
    assert torch.allclose(flat(first.model.parameters()), flat(second.model.parameters()), atol=1e-6)
