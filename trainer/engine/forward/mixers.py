"""Running a hybrid model's *mixers* on a pack: its convolutions, linear attention and Mamba layers.

A mixer carries a state from each token of a row to the next, so it cannot take a tree. It gets the pack's paths from
the root to each leaf instead, as the rows of a batch. The rest of the model still computes a shared prefix once.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.engine.forward.pack import Pack

_MOST_PADDING = 0.25
"""The share of a batch's width by which its shortest path may be padded."""
_FREE_PADDING = 64
"""The number of tokens by which any path may be padded. The kernels work in chunks of about this size anyway."""
_MOST_KEPT = 1.5
"""If the batches have more than this many times the pack's tokens, their activations are recomputed and not kept."""


class _Batch(NamedTuple):
    """Paths of about the same length. They are padded on the right, which cannot change the tokens before."""

    tokens: Tensor
    """For each path and position, the token's index in the pack."""
    outputs: Tensor
    """The places in the flattened batch whose outputs are used. A shared token's is taken from its first path."""


class MixerPlan:
    """How the mixers compute one pack. No batch has more tokens than the pack."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._pack, self._device = pack, device

    def mix(self, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Returns for each token of the pack what the mixer gives at the end of that token's own path."""
        batches, order = self._batches

        def run(batch: _Batch, states: Tensor) -> Tensor:
            # Unlike indexing, an embedding adds up the gradients of a shared token in a fixed order.
            return mixer(nn.functional.embedding(batch.tokens, states)).flatten(0, 1)[batch.outputs]

        is_large = sum(batch.tokens.numel() for batch in batches) > _MOST_KEPT * len(order)
        call = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False) if is_large else run
        return torch.cat([call(batch, hidden[0]) for batch in batches])[None, order]

    @cached_property
    def _batches(self) -> tuple[list[_Batch], Tensor]:
        """The batches, and for each token of the pack its place among their outputs."""
        pack, leaves = self._pack, self._pack.leaves()
        lengths, starts = pack.positions[leaves] + 1, np.append(0, leaves[:-1] + 1)
        batches, sources = [], []
        for members in _similar_lengths(lengths.tolist(), len(pack.ids)):
            tokens, outputs = np.zeros((len(members), lengths[members[0]]), np.intp), []
            for row, number in enumerate(members):
                tokens[row, : lengths[number]] = pack.visible_from(leaves[number], leaves[number] + 1)
                sources.append(own := np.arange(starts[number], leaves[number] + 1))
                outputs.append(row * tokens.shape[1] + pack.positions[own])
            batches.append(_Batch(*(torch.tensor(a, device=self._device) for a in (tokens, np.concatenate(outputs)))))
        return batches, torch.tensor(np.concatenate(sources).argsort(), device=self._device)


def _similar_lengths(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Divides the paths' numbers into batches of at most `budget` tokens, each with its longest path first."""
    batches: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        width = lengths[batches[-1][0]] if batches else 0
        is_similar = width - lengths[number] <= max(_FREE_PADDING, _MOST_PADDING * width)
        if batches and is_similar and (len(batches[-1]) + 1) * width <= budget:
            batches[-1].append(number)
        else:
            batches.append([number])
    return batches


def mixers_of(layer: nn.Module) -> list[nn.Module]:
    """Returns the layer's mixers. In transformers, each of them starts with a short convolution."""
    return [child for child in layer.children() if any(isinstance(part, nn.Conv1d) for part in child.modules())]


def accept_mixer_plans(layers: Sequence[nn.Module]) -> None:
    """Make the layers follow a `MixerPlan` that they get as the keyword argument `mixer_plan`."""
    for layer in layers:
        if mixers := mixers_of(layer):
            layer.forward = partial(_layer_forward, layer.forward, mixers)


def _layer_forward(forward: Callable[..., Any], mixers: list[nn.Module], *arguments: Any, **options: Any) -> Any:
    """Not every layer passes its keyword arguments on to its mixer, so the mixer is given the plan for this call."""
    if (plan := options.pop("mixer_plan", None)) is None:
        return forward(*arguments, **options)
    originals = [mixer.forward for mixer in mixers]
    try:
        for mixer, original in zip(mixers, originals, strict=True):
            mixer.forward = partial(_mixer_forward, plan, original)
        return forward(*arguments, **options)
    finally:
        for mixer, original in zip(mixers, originals, strict=True):
            mixer.forward = original


def _mixer_forward(plan: MixerPlan, forward: Callable[[Tensor], Tensor], hidden_states: Tensor, **_: Any) -> Tensor:
    """The other arguments are a cache and a mask for padding on the left, and a pack has neither."""
    return plan.mix(forward, hidden_states)
