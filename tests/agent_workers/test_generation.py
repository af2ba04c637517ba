"""The sampler against plain transformers, and the trainer's log-probabilities against the sampler's."""

import asyncio
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import generation

from agent_workers.backends.sampler import Sampler
from agent_workers.generation import GenerationRequest
from infra.errors import InputError
from infra.messages.tokens import Tokens
from infra.messages.types import Row, SampleMeta
from infra.models.chat import PromptEncoder
from infra.models.loading import load_model
from infra.settings.schema import RolloutSettings
from tests.support.agents import rollouts
from tests.support.models import ARCHITECTURES, make_model, make_tokenizer
from trainer.engine.forward.policy import Policy

PROMPTS = [(1, 9, 9, 7), (1, 9, 9, 8, 12, 20, 21, 22, 6), (1, 9, 9, 7, 15)]
SAMPLING = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"repetition_penalty": 1.5},
    {"temperature": 1.4, "top_k": 12, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.2, "stop": ["b", "1"]},
]


def ask(prompt, seed):
    return GenerationRequest(prompt, seed, 10)


def generate(model, requests, **settings):
    rollout = RolloutSettings(**{"max_new_tokens": 10} | settings)
    requests = [replace(request, max_tokens=rollout.max_new_tokens, stop=rollout.stop) for request in requests]
    endings = Sampler(model, make_tokenizer(), rollout).generate(requests)
    return [done for _, done in sorted(pair for ended in endings for pair in ended)]


def reference_log_probs(model, ids, rollout):
    """For the token after `ids`, by transformers' own forward pass and logits processors."""
    processors = [
        generation.RepetitionPenaltyLogitsProcessor(rollout.repetition_penalty),
        generation.TemperatureLogitsWarper(rollout.temperature),
        generation.TopKLogitsWarper(rollout.top_k or 10**6),
        generation.TopPLogitsWarper(rollout.top_p),
        generation.MinPLogitsWarper(rollout.min_p),
    ]
    ids = torch.tensor([ids])
    with torch.no_grad():
        return generation.LogitsProcessorList(processors)(ids, model(ids).logits[:, -1]).log_softmax(-1)[0]


def trainer_gap(model, groups, rollout):
    policy, gaps = Policy(model, rollout, 4096), []
    for pack in policy.packs(groups):
        with torch.no_grad():
            gaps.append(policy(pack)[0].cpu().numpy() - np.concatenate([s.log_probs for s in pack.samples]))
    assert sum(map(len, gaps)) == sum(len(sequence.log_probs) for group in groups for sequence in group)
    return np.abs(np.concatenate(gaps)).max()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*(("llama", s) for s in SAMPLING), *((name, {}) for name in list(ARCHITECTURES)[1:])],
    ids=str,
)
def test_sampler_transformers_and_trainer_agree(architecture, settings):
    model, rollout = make_model(architecture), RolloutSettings(**settings)
    requests = [ask(prompt, seed) for seed, prompt in enumerate(p for p in PROMPTS for _ in range(4))]
    completions = generate(model, requests, **settings)
    sequences = [Tokens.single_turn(r.prompt, c.ids, c.log_probs) for r, c in zip(requests, completions, strict=True)]
    for request, done in zip(requests, completions, strict=True):
        histories = ([*request.prompt, *done.ids[:n]] for n in range(len(done.ids)))
        expected = [reference_log_probs(model, ids, rollout)[t] for ids, t in zip(histories, done.ids, strict=True)]
        assert done.log_probs == pytest.approx(torch.stack(expected).tolist(), abs=1e-4)
    assert trainer_gap(model, [sequences[n : n + 4] for n in (0, 4, 8)], rollout) < 1e-4


def test_tokens_are_drawn_as_often_as_their_log_probabilities_say():
    model, settings = make_model(), {"temperature": 0.7, "top_k": 4, "max_new_tokens": 1}
    drawn = Counter(done.ids[0] for done in generate(model, [ask(PROMPTS[0], n) for n in range(4000)], **settings))
    expected = reference_log_probs(model, PROMPTS[0], RolloutSettings(**settings)).exp()
    assert len(drawn) == 4
    assert [drawn[token] / 4000 for token in range(len(expected))] == pytest.approx(expected.tolist(), abs=0.025)


def test_a_sample_does_not_depend_on_its_batch_and_greedy_is_transformers_greedy():
    model = make_model()
    requests = [ask(prompt, seed) for prompt in PROMPTS for seed in (1, 2, None)]
    together = [done.ids for done in generate(model, requests)]
    assert together == [generate(model, [request])[0].ids for request in requests]
    for prompt, ids in zip(PROMPTS, together[2::3], strict=True):
        assert [*prompt, *ids] == model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)[0].tolist()


def test_a_group_has_one_prefill_and_a_common_start_is_computed_once():
    model, shapes = make_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    generate(model, [ask(prompt, seed) for prompt in PROMPTS for seed in range(8)], max_new_tokens=1)
    assert shapes == [(1, 3), (3, 6)]


def test_each_way_to_stop_keeps_the_sampled_ids():
    model, tokenizer = make_model(spread=0.02), make_tokenizer()
    requests = [ask(PROMPTS[0], seed) for seed in range(400)]
    free, stopped = generate(model, requests), generate(model, requests, stop=["ab", "7"])
    assert {done.stop_reason for done in stopped} == {"end", "stop", "length"}
    endings = Counter()
    for whole, done in zip(free, stopped, strict=True):
        assert done.ids == whole.ids[: len(done.ids)]
        assert (done.ids[-1] == tokenizer.eos_token_id) == (done.stop_reason == "end")
        assert done.stop_reason != "length" or len(done.ids) == 10
        if done.stop_reason == "stop":
            endings[re.search("(ab|7)$", tokenizer.decode(done.ids))[0]] += 1
            assert not re.search("ab|7", tokenizer.decode(done.ids[:-1]))
    assert endings.keys() == {"ab", "7"}


def test_a_model_that_lacks_weights_is_refused(tiny_model, tmp_path):
    model = load_model(str(tiny_model), torch.device("cpu"), torch.float32)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "model.norm" not in k})
    with pytest.raises(InputError, match=r"model.name: .* is no language model: it has no weights for model.norm"):
        load_model(str(tmp_path), torch.device("cpu"), torch.float32)


def run_single_turn(name, rows, **settings):
    model = load_model(str(name), torch.device("cpu"), torch.float32)
    encoder = PromptEncoder(str(name), rollout := RolloutSettings(**settings))

    async def sample(request):
        [[(_, completion)]] = Sampler(model, encoder.tokenizer, rollout).generate([request])
        return completion

    async def run():
        async with rollouts(name, rollout={"max_new_tokens": 5, **settings}) as runner:
            metas = [(SampleMeta(id=str(n), group=str(n), kind="train", step=3), row) for n, row in enumerate(rows)]
            return [await runner.run(t.for_sample(index, 0), row, sample) for t, row in metas for index in range(2)]

    return model, encoder.tokenizer, asyncio.run(run())


@pytest.mark.parametrize(
    ("prompt", "settings", "text"),
    [
        ("a?", {}, "<user>a?<end><assistant>"),
        ("a?", {"chat_template_kwargs": {"think": True}}, "<user>a?<end><assistant><think>"),
        ("a?", {"system_prompt": "be"}, "<system>be<end><user>a?<end><assistant>"),
        ([{"role": "user", "content": "a?"}, {"role": "assistant", "content": "b:"}], {}, "<user>a?<end><assistant>b:"),
    ],
)
def test_a_trajectory_has_the_templates_prompt_and_the_rows_columns(tiny_model, prompt, settings, text):
    row = Row(prompt=prompt, ground_truth=7, data_source="d", extra={"tests": ["a"], "meta": {"k": 1}})
    model, tokenizer, trajectories = run_single_turn(tiny_model, [row], **settings)
    group, sample = [Tokens.unpack(trajectory.tokens) for trajectory in trajectories], trajectories[0].sample
    assert tokenizer.decode(group[0].ids[~group[0].mask].tolist()) == text
    assert trainer_gap(model, [group], RolloutSettings(**settings)) < 1e-4
    assert (sample.prompt, sample.ground_truth, sample.data_source, sample.extra) == (prompt, 7, "d", row.extra)
    assert (sample.token_count, sample.step) == (group[0].mask.sum(), 3)
    assert sample.messages[-1] == {"role": "assistant", "content": "b:" * text.endswith("b:") + sample.response}


def test_a_prompt_that_cannot_be_used_fails_its_own_samples_only(tiny_model):
    _, _, trajectories = run_single_turn(tiny_model, [Row(prompt="a" * 20_000), Row(prompt="a")], batch_size=1)
    assert [trajectory.status for trajectory in trajectories] == ["failed", "failed", "generated", "generated"]
    assert "no room for the response" in trajectories[0].error


@pytest.mark.slow
def test_the_trainer_agrees_with_the_sampler_on_a_real_model(real_model):
    settings = {"temperature": 0.8, "top_p": 0.9}
    model, _, trajectories = run_single_turn(real_model, [Row(prompt="Name a colour."), Row(prompt="2+2?")], **settings)
    sequences = [Tokens.unpack(trajectory.tokens) for trajectory in trajectories]
    assert trainer_gap(model, [sequences[:2], sequences[2:]], RolloutSettings(**settings)) < 1e-3


@pytest.mark.gpu
def test_the_trainer_agrees_with_the_sampler_in_bf16_on_cuda():
    requests = [ask(PROMPTS[1], seed) for seed in range(8)]
    completions = generate(make_model(spread=0.05).to("cuda", torch.bfloat16), requests)
    group = [Tokens.single_turn(PROMPTS[1], done.ids, done.log_probs) for done in completions]
    assert trainer_gap(make_model(spread=0.05).cuda(), [group], RolloutSettings()) < 0.05
