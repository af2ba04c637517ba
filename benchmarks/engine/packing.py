"""What the trainer's packs cost, counted and not timed: operations on a long prompt, and forward passes in a step."""

import random
from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.engine.trainer_step import SETTINGS, make_batch
from benchmarks.support.report import row
from infra.settings.schema import RolloutSettings
from trainer.batches.samples import TrainingGroup, TrainingSample
from trainer.engine.forward.policy import Policy

PROMPT_TOKENS, REPLY_TOKENS = 24_000, 1000
SHAPES = {
    "SmolLM2-135M": (49_152, 576, 1536, 30, 9, 3),
    "Qwen2.5-7B": (152_064, 3584, 18_944, 28, 28, 4),
}
"""The vocabulary, the width, the MLP's width, and the numbers of layers, of heads and of key heads."""

_SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100, "pad_token_id": 0}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_WINDOW = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt_oss": {**_WINDOW, **_EXPERTS, "num_local_experts": 4},
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW,
    "gemma4_text": {**_WINDOW, "vocab_size_per_layer_input": 100},
    "mistral": {"sliding_window": 128},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": {**_LINEAR, **_EXPERTS, "num_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8},
}


def counted_operations(model: Any, batch: list[TrainingGroup]) -> tuple[int, int]:
    """Returns the operations of the trainer's forward and backward passes, and the tokens of the largest pass."""
    policy = Policy(model, RolloutSettings(), SETTINGS.micro_batch_tokens)
    policy.recompute_activations(all_of_them=SETTINGS.gradient_checkpointing)
    # Like torch's formulas for its CUDA kernels, these count each pair in a call, whether it is masked or not.
    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *s, **_: sdpa_flop_count(*s[:3]),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda *s, **_: sdpa_backward_flop_count(*s[:4])
        ),
    }
    packs = list(policy.packs(batch))
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        for pack in packs:
            policy(pack)[0].sum().backward()
    return counter.get_total_flops(), max(len(pack.ids) for pack in packs)


def needed_operations(model: Any, replies: int) -> int:
    """Each token of the tree passes each matrix once forward and twice backward, and sees only its ancestors.

    A fused attention kernel has two products forward and five backward.
    """
    config, inputs = model.config, REPLY_TOKENS - 1  # A reply's last token is no input.
    weights = sum(p.numel() for p in model.model.layers.parameters() if p.dim() == 2)
    tokens, predictors = PROMPT_TOKENS + replies * inputs, 1 + replies * inputs
    pairs = sum(range(PROMPT_TOKENS + 1)) + replies * sum(range(PROMPT_TOKENS + 1, PROMPT_TOKENS + inputs + 1))
    attention = 7 * 2 * pairs * config.hidden_size * config.num_hidden_layers
    return int(3 * 2 * (tokens * weights + predictors * model.lm_head.weight.numel()) + attention)


def long_prompt() -> None:
    for name, (vocabulary, width, inner, layers, heads, key_heads) in SHAPES.items():
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
        )
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        counted, largest = counted_operations(model, make_batch(1, PROMPT_TOKENS, REPLY_TOKENS))
        work = f"TFLOP for 8 replies of {REPLY_TOKENS:,} tokens to a prompt of {PROMPT_TOKENS:,}, {name}"
        row(work, [counted / 1e12], "the prefix tree", [needed_operations(model, 8) / 1e12])
    row("Tokens in the largest of those passes", [largest], "one prompt and reply", [PROMPT_TOKENS + REPLY_TOKENS])


def passes() -> None:
    chance = random.Random(0)

    def ids(shortest: int, longest: int) -> list[int]:
        return chance.choices(range(100), k=chance.randint(shortest, longest))

    prompts = [ids(200, 1000) for _ in range(64)]
    batch = [[TrainingSample.made_up(prompt, ids(20, 400)) for _ in range(16)] for prompt in prompts]

    def count(model_type: str, **sizes: Any) -> int:
        config = transformers.AutoConfig.for_model(model_type, **_SMALL, **_HEADS, **sizes)
        policy = Policy(
            transformers.AutoModelForCausalLM.from_config(config), RolloutSettings(), SETTINGS.micro_batch_tokens
        )
        packs = list(policy.packs(batch))
        assert max(len(pack.ids) for pack in packs) <= SETTINGS.micro_batch_tokens
        return len(packs)

    dense = count("qwen2")
    for model_type, sizes in FAMILIES.items():
        row(f"Forward passes for 64 x 16 samples, `{model_type}`", [count(model_type, **sizes)], "`qwen2`", [dense])


def main() -> None:
    long_prompt()
    passes()
