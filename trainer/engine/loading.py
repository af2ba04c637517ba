"""Loading the models that a rank needs onto the CPU. Under FSDP2, a rank loads only its own rows of each weight."""

import contextlib
from typing import Any

import torch
from torch import nn

from infra.models.adapters import attach_adapter, merge_adapter
from infra.models.loading import CPU, load_base, load_model, load_partial_base
from infra.models.partial import Shard, posing_as_fp32
from infra.models.parts import text_parameters
from infra.models.pretrained import Pretrained
from infra.models.support import beyond_plain_lora
from trainer.engine.lora import add_adapter, check_modules
from trainer.engine.settings import EngineSettings


class ModelLoader:
    """One rank's way to load a model. Weights that train are in fp32, and frozen ones in `frozen_dtype`."""

    def __init__(self, shard: Shard | None, frozen_dtype: torch.dtype) -> None:
        """With a `shard`, the models have partial weights, which only FSDP2 can complete."""
        self._shard, self._frozen_dtype = shard, frozen_dtype

    def trainable(self, original: Pretrained, settings: EngineSettings) -> Any:
        """Returns the policy's model, with its adapter under LoRA. Its towers are frozen."""
        if (lora := settings.trainer.lora) is None:
            model = self._merged(original, torch.float32)
        else:
            if not original.adapter:
                check_modules(original, lora)
            shard = self._shard
            model = (
                load_partial_base(original, self._frozen_dtype, shard) if shard else load_base(original, torch.float32)
            )
            with posing_as_fp32(model) if shard else contextlib.nullcontext():
                if original.adapter:
                    attach_adapter(model, original.name, original.key)
                else:
                    add_adapter(model, lora, settings.seed, settings.checkpoint)
        for name in dict(model.named_parameters()).keys() - text_parameters(model).keys():
            model.get_parameter(name).requires_grad_(False)
        return self._with_frozen_dtype(model)

    def frozen(self, pretrained: Pretrained) -> Any:
        """Returns a model of which no weight trains."""
        return self._with_frozen_dtype(self._merged(pretrained, self._frozen_dtype).requires_grad_(False))

    def _merged(self, pretrained: Pretrained, dtype: torch.dtype) -> Any:
        """Returns the model with its adapter merged in, if it has one. The weights are in fp32 or in `dtype`."""
        shard = self._shard
        # An adapter that is more than plain LoRA may need whole weights, as PiSSA's decomposition does.
        if shard is None or (pretrained.adapter and beyond_plain_lora(pretrained.adapter)):
            return load_model(pretrained.name, CPU, torch.float32, pretrained.key)
        if not pretrained.adapter:
            return load_partial_base(pretrained, dtype, shard)

        def drop_other_rows(layer: nn.Module) -> None:
            for parameter in layer.parameters():
                parameter.data = shard.partial(parameter, parameter.dtype)

        model = load_partial_base(pretrained, torch.float32, shard)
        attach_adapter(model, pretrained.name, pretrained.key)
        merge_adapter(model, after_each=drop_other_rows)
        return model

    def _with_frozen_dtype(self, model: Any) -> Any:
        dtype = self._frozen_dtype
        for parameter in model.parameters():
            if not parameter.requires_grad and parameter.dtype != dtype:
                parameter.data = self._shard.partial(parameter, dtype) if self._shard else parameter.data.to(dtype)
        return model
