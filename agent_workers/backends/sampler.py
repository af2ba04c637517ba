"""Batched sampling from a transformers model.

Sequences whose tokens are the same so far share one row of the batch, a *branch*, which splits when they draw different
tokens. So a group has one prefill, and a finished sequence costs nothing more.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from agent_workers.backends.attention import group_query_heads
from agent_workers.backends.cache import make_room
from agent_workers.generation import Completion, GenerationRequest
from infra.models.chat import end_ids
from infra.models.forward.cpu_products import reordered_weights, speed_up_linear_layers
from infra.models.forward.distribution import adjusted_logits, truncated
from infra.models.forward.positions import allows_left_padding, attends_to_everything, fix_rope_factors
from infra.models.loading import cache_argument
from infra.settings.schema import RolloutSettings

_FEW_NEW_TOKENS = 16
"""For replies up to this length, spare room in the cache and reordered weights would cost more than they save."""


@dataclass(slots=True)
class _Sequence:
    """The reply to one request, while it is being sampled."""

    index: int
    """The request's place in the list that `generate` was given."""
    request: GenerationRequest
    rng: random.Random | None
    """The sequence's own random numbers, or None for greedy decoding."""
    branch: int
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class Sampler:
    """A decoding loop for a transformers model, which gives each sampled token with its log-probability."""

    def __init__(self, model: Any, tokenizer: Any, rollout: RolloutSettings) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._rollout = rollout
        self._end_ids = end_ids(model.generation_config, tokenizer)
        fix_rope_factors(model, rollout)
        speed_up_linear_layers(model)
        group_query_heads(model)

    @torch.inference_mode()
    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[list[tuple[int, Completion]]]:
        """Yield completions as they end, each with the index of its request."""
        longest = max(len(r.prompt) for r in requests) + max(r.max_tokens for r in requests)
        padded = allows_left_padding(self._model, longest)
        # If the model allows no padding, only prompts of equal length share a batch.
        batches: dict[int, dict[int, GenerationRequest]] = {}
        for index, request in enumerate(requests):
            batches.setdefault(0 if padded else len(request.prompt), {})[index] = request
        for batch in batches.values():
            is_long = max(request.max_tokens for request in batch.values()) > _FEW_NEW_TOKENS
            with reordered_weights(self._model) if is_long else contextlib.nullcontext():
                yield from self._generate_together(batch)

    def _generate_together(self, requests: dict[int, GenerationRequest]) -> Iterator[list[tuple[int, Completion]]]:
        prompts = {prompt: branch for branch, prompt in enumerate(dict.fromkeys(r.prompt for r in requests.values()))}
        sequences = [
            _Sequence(index, r, None if r.seed is None else random.Random(r.seed), prompts[r.prompt])
            for index, r in requests.items()
        ]
        batch = _DecodingBatch(self._model, list(prompts), max(request.max_tokens for request in requests.values()))
        while sequences:
            self._draw(batch.logits, sequences)
            reasons = [self._stop_reason(sequence.ids, sequence.request) for sequence in sequences]
            pairs = zip(sequences, reasons, strict=True)
            if ended := [(s.index, Completion(s.ids, s.log_probs, why)) for s, why in pairs if why]:
                yield ended
            sequences = [sequence for sequence, reason in zip(sequences, reasons, strict=True) if not reason]
            branches: dict[tuple[int, int], int] = {}
            for sequence in sequences:
                sequence.branch = branches.setdefault((sequence.branch, sequence.ids[-1]), len(branches))
            if branches:
                batch.advance([parent for parent, _ in branches], [token for _, token in branches])

    def _draw(self, logits: Tensor, sequences: list[_Sequence]) -> None:
        """Append one token to each sequence. `logits` has one row for each branch."""
        rollout, device = self._rollout, logits.device
        histories: list[Sequence[int]] = []
        if rollout.repetition_penalty != 1:
            by_branch = {sequence.branch: sequence for sequence in sequences}
            histories = [[*sequence.request.prompt, *sequence.ids] for _, sequence in sorted(by_branch.items())]
        log_probs = truncated(adjusted_logits(logits, histories, rollout), rollout).log_softmax(-1)
        if log_probs.isnan().any():
            raise FloatingPointError("the model's output is not a number: its weights have diverged")
        branches = torch.tensor([sequence.branch for sequence in sequences], device=device)
        tokens = log_probs.argmax(-1)[branches]
        if drawing := [(i, s.branch, s.rng.random()) for i, s in enumerate(sequences) if s.rng]:
            # Inverse transform sampling: take the first token at which the running total passes the random number.
            totals = log_probs.exp().cumsum(-1, dtype=torch.float64)
            for i, branch, draw in drawing:
                tokens[i] = torch.searchsorted(totals[branch], draw * totals[branch, -1], right=True)
        for sequence, token, log_prob in zip(
            sequences, tokens.tolist(), log_probs[branches, tokens].tolist(), strict=True
        ):
            sequence.ids.append(token)
            sequence.log_probs.append(log_prob)

    def _stop_reason(self, ids: list[int], request: GenerationRequest) -> str | None:
        if ids[-1] in self._end_ids:
            return "end"
        # Each token has at least one byte, so a stop string that has just been completed lies within these tokens.
        if any(stop in self._tokenizer.decode(ids[-len(stop.encode()) - 1 :]) for stop in request.stop):
            return "stop"
        return "length" if len(ids) == request.max_tokens else None


class _DecodingBatch:
    """A batch that is being decoded: the model's cache for each branch, and the logits of each branch's next token."""

    def __init__(self, model: Any, prompts: list[tuple[int, ...]], max_new_tokens: int) -> None:
        self._model = model
        self._cache: Any = None
        self._cache_argument = cache_argument(model)
        self._mask = torch.ones(1, 0, dtype=torch.long, device=model.device)
        shared = 0
        if len(prompts) > 1 and attends_to_everything(model, max(map(len, prompts)) + max_new_tokens):
            # What all prompts start with, such as a system message, is computed once. Padding then follows it.
            columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
            shared = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
        if shared:
            self._run([prompts[0][:shared]])
        self._select([0] * len(prompts))
        self._run([prompt[shared:] for prompt in prompts])
        if max_new_tokens > _FEW_NEW_TOKENS:
            make_room(self._cache)

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Make branch i the branch `parents[i]` followed by `tokens[i]`."""
        if parents != list(range(len(self._mask))):
            self._select(parents)
        self._run([(token,) for token in tokens])

    def _select(self, rows: list[int]) -> None:
        """Keep these rows of the cache, in this order. A row may be listed several times."""
        indices = torch.tensor(rows, device=self._mask.device)
        self._mask = self._mask[indices]
        if self._cache is not None:
            self._cache.reorder_cache(indices)

    def _run(self, rows: Sequence[tuple[int, ...]]) -> None:
        """Feed each branch its next tokens, padded on the left, and keep the logits of the last position."""
        width, device = max(map(len, rows)), self._mask.device
        ids = torch.tensor([(0,) * (width - len(row)) + row for row in rows], device=device)
        real = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        self._mask = torch.cat([self._mask, real], dim=1)
        positions = (self._mask.cumsum(1)[:, -width:] - 1).clamp(min=0)
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self._cache},
        )
        self._cache = output[self._cache_argument]
        self.logits = output.logits[:, -1]
