"""Finding out which of the trainer's savings an architecture allows, by trying them beside a plain forward pass.

The trial runs on a *stand-in*: a model of the same architecture with random weights in fp32, which take the memory of
one matrix. So it needs none of the real weights, which a rank may hold only in part. The stand-in's windows are short,
so that a few tokens reach beyond them.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infra.models.partial import untouched_zeros
from trainer.batches.samples import TrainingSample
from trainer.engine.forward.head import logits_of
from trainer.engine.forward.packing import plain_packs, shared_packs
from trainer.engine.forward.passes import accept_trees, hidden_states, own_logits

_PROMPT, _REPLIES = (1, 2, 3), ((4, 5, 6, 7, 4), (9, 8, 10, 11))
_TOKENS = 12
"""All ids of the trial are below this number."""
_WINDOWS = ("sliding_window", "attention_chunk_size", "floor_scale")
_SHORT_WINDOW = 4
_KNOWN_LAYERS = {
    *("full_attention", "sliding_attention", "chunked_attention", "attention"),
    *("linear_attention", "conv", "mamba", "hybrid", "moe", "mlp"),
}
"""Other kinds of layers, such as sparse attention, may differ from these only in sequences longer than the trial's."""


class Abilities(NamedTuple):
    """What the trial has found."""

    has_plain_head: bool
    """Whether `logits_of` gives the model's own logits, so that they can be computed in chunks."""
    vocabulary: int
    takes_trees: bool
    """Whether a pack with several paths gives the logits of each path alone."""
    takes_trees_beyond_window: bool
    """Whether that also holds for paths that are longer than the model's sliding window."""


_found: dict[str, Abilities] = {}


def abilities_of(model: Any) -> Abilities:
    """Returns the abilities of the model's architecture. Only the model's class and config are read."""
    key = f"{type(model)} {model.config.to_json_string()}"
    if key not in _found:
        with torch.no_grad():
            _found[key] = _try(model)
    return _found[key]


def _try(model: Any) -> Abilities:
    stand_in = _stand_in(model, short_windows=True)
    [alone] = plain_packs(_group_for(model)[1])
    indexes = alone.samples[0].predictors
    expected = own_logits(stand_in, alone, [], indexes)
    try:
        has_plain_head = _close(logits_of(stand_in, hidden_states(stand_in, alone, [], indexes)), expected)
    except (RuntimeError, TypeError, ValueError):
        has_plain_head = False
    beyond_window = _takes_trees(stand_in, expected)
    del stand_in
    takes_trees = beyond_window
    if not takes_trees and getattr(model.config.get_text_config(), "sliding_window", None):
        stand_in = _stand_in(model, short_windows=False)
        takes_trees = _takes_trees(stand_in, own_logits(stand_in, alone, [], indexes))
    return Abilities(has_plain_head, expected.shape[-1], takes_trees, beyond_window)


def _group_for(model: Any) -> list[TrainingSample]:
    """Returns two samples with one prompt. Their ids fit even the smallest vocabulary."""
    vocabulary = model.config.get_text_config().vocab_size
    prompt, *replies = ([token % vocabulary for token in ids] for ids in (_PROMPT, *_REPLIES))
    return [TrainingSample.made_up(prompt, reply) for reply in replies]


def _takes_trees(stand_in: Any, expected: Tensor) -> bool:
    kinds = getattr(stand_in.config.get_text_config(), "layer_types", None) or ()
    if not _KNOWN_LAYERS.issuperset(kinds):
        return False
    accept_trees(stand_in)
    [pack] = shared_packs([_group_for(stand_in)], 100)
    try:
        return _close(own_logits(stand_in, pack, [], pack.samples[1].predictors), expected)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False


def _close(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).norm() <= 1e-3 * expected.norm())


def _stand_in(model: Any, *, short_windows: bool) -> Any:
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    text = config.get_text_config()
    for name in _WINDOWS if short_windows else ():
        if getattr(text, name, None):
            setattr(text, name, _SHORT_WINDOW)
    with torch.device("meta"):
        stand_in = type(model)(config)
    for module in stand_in.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    stand_in.initialize_weights()  # This fills the buffers, such as RoPE's frequencies.
    _give_random_weights(stand_in, text.vocab_size, spread=text.hidden_size**-0.5)
    return stand_in.eval()


def _give_random_weights(model: Any, vocabulary: int, spread: float) -> None:
    """All matrices are views of one array, but those with a row for each token are zero beyond the trial's tokens."""
    generator = torch.Generator().manual_seed(0)
    places = [(module, name, p.shape) for module in model.modules() for name, p in module.named_parameters("", False)]
    tables = {shape for _, _, shape in places if len(shape) == 2 and shape[0] == vocabulary}
    largest = max(shape.numel() for _, _, shape in places if shape not in tables)
    pool = torch.empty(largest).normal_(std=spread, generator=generator)
    for module, name, shape in places:
        if shape in tables:
            values = untouched_zeros(shape, torch.float32)
            values[:_TOKENS].normal_(std=4 * spread, generator=generator)
        elif len(shape) > 1 or name == "bias":
            values = pool[: shape.numel()].view(shape)
        else:
            values = torch.empty(shape).uniform_(0.5, 1.5, generator=generator)
        setattr(module, name, nn.Parameter(values, requires_grad=False))
