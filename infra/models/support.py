"""Which models can be trained, judged from their config alone. This needs no torch, so it runs before weights load."""

import logging
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from infra.errors import InputError
from infra.models.pretrained import Pretrained
from infra.settings.schema import LoraSettings, RolloutSettings

log = logging.getLogger(__name__)

EXPERTS = "experts"
"""The name in `trainer.lora.modules` for the routed experts of a mixture of experts."""

NOT_SERVED = {EXPERTS, "router", "gate", "shared_expert_gate", "kv_b_proj"}
"""The modules whose weights vLLM reads directly, so that it would miss their adapters or need them in another form."""

DEQUANTIZERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
"""The methods of quantization that transformers can undo while it loads, each with the class that asks for it."""

# Options of peft with which an adapter is more than two matrices for each layer.
_BEYOND_PLAIN_LORA = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
_SEE_FAMILIES = "docs/families.md lists the models that are supported"


def check_model(model: Pretrained, rollout: RolloutSettings) -> None:
    """Raise InputError unless the model can be sampled from and trained with these settings."""
    config, text = model.config, model.config.get_text_config()
    where = f"{model.key}: {model.name}"
    is_decoder = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_towers(config)
    is_masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    sees_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if not is_decoder or config.is_encoder_decoder or is_masked or sees_ahead:
        raise InputError(
            f"{where} is no decoder-only language model (its type is {config.model_type}). {_SEE_FAMILIES}"
        )
    if text.model_type in rollout.traits.unsupported_models:
        raise InputError(
            f"{where} cannot be sampled from in batches (its type is {config.model_type}). {_SEE_FAMILIES}"
        )
    if model.quantization not in (None, *DEQUANTIZERS):
        raise InputError(
            f"{where} is quantized with {model.quantization}, and such weights cannot be trained. "
            "Use the bf16 checkpoint that it was made from"
        )
    if model.adapter and (kind := model.adapter.get("peft_type")) != "LORA":
        raise InputError(f"{where} is an adapter of the type {kind}. Only LoRA is read: merge it into its base model")
    if uses_long_factors(config, rollout) and text.model_type != "phi3":
        raise InputError(
            f"{where} changes its position embedding after {longrope_boundary(config)} tokens. "
            "Set rollout.max_length to that or less"
        )


def check_training(model: Pretrained, rollout: RolloutSettings, lora: LoraSettings | None) -> None:
    """Raise InputError unless the backend can load the weights that are trained with this `trainer.lora`."""
    where = f"{model.key}: {model.name}"
    if lora and model.adapter and (option := beyond_plain_lora(model.adapter)):
        raise InputError(
            f"{where} is an adapter with {option}, and trainer.lora continues only plain LoRA. "
            "Merge it into its base model first, or remove trainer.lora to train all weights"
        )
    trains_experts = not lora or (model.adapter.get("target_parameters") if model.adapter else EXPERTS in lora.modules)
    if rollout.traits.uses_servers and "cpu" in rollout.devices and _has_experts(model.config) and trains_experts:
        raise InputError(
            f"{where} is a mixture of experts, and on a CPU vLLM cannot reload the experts' weights. "
            "Set trainer.lora with its default modules, or set rollout.backend to transformers"
        )
    dequantizer = DEQUANTIZERS.get(model.quantization or "")
    if dequantizer and rollout.traits.uses_servers and not publishes_adapter(model, rollout, lora):
        raise InputError(
            f"{where} is quantized with {model.quantization}, so vLLM could not load trained weights in its place, "
            "but only a new adapter on the default trainer.lora.modules, on a GPU. Otherwise, name a bf16 copy: "
            f"load the model in transformers with quantization_config={dequantizer}(dequantize=True), and save it"
        )


def publishes_adapter(model: Pretrained, rollout: RolloutSettings, lora: LoraSettings | None) -> bool:
    """Whether a publication is the adapter alone. An adapter that vLLM could not serve is merged into the weights."""
    if lora is None or not rollout.traits.uses_servers:
        return lora is not None
    if model.config.model_type in rollout.traits.models_without_lora:
        return False
    # With LoRA enabled, vLLM runs experts only in kernels for GPUs. A saved adapter may be on the experts themselves.
    if _has_experts(model.config) and (model.adapter or "cpu" in rollout.devices):
        return False
    return not any(NOT_SERVED.intersection(module.split(".")) for module in lora.modules)


def check_run(name: str, rollout: RolloutSettings, lora: LoraSettings | None) -> None:
    """Make all checks of the model `name`, and warn of what its user may not expect. One role of a run calls this."""
    model = Pretrained(name)
    check_model(model, rollout)
    check_training(model, rollout, lora)
    if uses_long_factors(model.config, rollout):
        message = "rollout.max_length is above %d, so LongRoPE's long factors apply to short sequences too, as in vLLM"
        log.warning(message, longrope_boundary(model.config))
    elif (boundary := longrope_boundary(model.config)) and not rollout.max_length:
        log.warning("%s uses LongRoPE, so its context is %d tokens unless rollout.max_length is set", name, boundary)
    if lora and model.adapter and lora.model_fields_set:
        log.warning("the adapter %s keeps its own rank, alpha and modules: those of trainer.lora are ignored", name)


def has_towers(config: Any) -> bool:
    """Whether the checkpoint holds a text model together with encoders for images or sound."""
    multimodal_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if multimodal_class is None or config.get_text_config() is config:
        return False
    return (
        multimodal_class in (config.architectures or [multimodal_class])
        or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )


def context_length(config: Any, rollout: RolloutSettings) -> int | None:
    """Return how many tokens a conversation may have, or None if there is no limit.

    The result is never above the model's own limit, so dynamic RoPE scaling never starts.
    """
    run_limit = rollout.max_length or longrope_boundary(config)
    return min(filter(None, (model_context(config), run_limit)), default=None)


def model_context(config: Any) -> int | None:
    """Return the model's own limit of tokens, if it has one."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def longrope_boundary(config: Any) -> int | None:
    """Return the length above which a model with LongRoPE changes from its short factors to its long ones."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def uses_long_factors(config: Any, rollout: RolloutSettings) -> bool:
    """Whether the run's context needs LongRoPE's long factors. A run keeps to one set of factors, as vLLM does."""
    boundary = longrope_boundary(config)
    return boundary is not None and (context_length(config, rollout) or 0) > boundary


def _has_experts(config: Any) -> bool:
    names = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(getattr(config.get_text_config(), name, None) for name in names)


def beyond_plain_lora(adapter: dict[str, Any]) -> str | None:
    """Return the first option with which an adapter is more than plain LoRA, or None.

    Initialisations such as PiSSA count, because they change the base model's weights.
    """
    if adapter.get("bias", "none") != "none":
        return "bias"
    if adapter.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        return "init_lora_weights"
    return next((option for option in _BEYOND_PLAIN_LORA if adapter.get(option)), None)
