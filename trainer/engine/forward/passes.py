"""Calling a model of transformers on a pack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from infra.models.parts import text_decoder
from trainer.engine.forward.attention.interface import AttentionPlan, accept_plans
from trainer.engine.forward.attention.kernels import Kernel
from trainer.engine.forward.mixers import MixerPlan, accept_mixer_plans
from trainer.engine.forward.pack import Pack


def layers_of(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def accept_trees(model: Any) -> None:
    """Make the model compute packs that are not plain. Other calls of the model are not affected."""
    accept_plans(model)
    accept_mixer_plans(layers_of(model))


def hidden_states(model: Any, pack: Pack, kernels: Sequence[Kernel], indexes: Any) -> Tensor:
    """Returns what the output head gets for the tokens at `indexes`."""
    # transformers does not find the base model of Llama 4, and gives the whole model in its place.
    body = text_decoder(model) if model.base_model is model else model.base_model
    hidden: Tensor = body(**_inputs(pack, kernels, model.device))[0][0, indexes]
    return hidden


def own_logits(model: Any, pack: Pack, kernels: Sequence[Kernel], indexes: Any) -> Tensor:
    """Returns the logits that the model itself computes for the tokens at `indexes`."""
    keep = torch.tensor(indexes, device=model.device)
    logits: Tensor = model(**_inputs(pack, kernels, model.device), logits_to_keep=keep).logits[0]
    # A few architectures ignore `logits_to_keep`.
    return logits if len(logits) == len(indexes) else logits[indexes]


def _inputs(pack: Pack, kernels: Sequence[Kernel], device: torch.device) -> dict[str, Any]:
    inputs = {
        "input_ids": torch.tensor(pack.ids[None], dtype=torch.long, device=device),
        "position_ids": torch.tensor(pack.positions[None], dtype=torch.long, device=device),
        "use_cache": False,
    }
    if pack.is_plain:
        return inputs
    return inputs | AttentionPlan(pack, kernels, device).arguments() | {"mixer_plan": MixerPlan(pack, device)}
