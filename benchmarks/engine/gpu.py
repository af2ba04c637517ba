"""The trainer's step and the reward `model` at 1.1 billion parameters, each beside plain transformers.

The models have Qwen3's architecture and random weights, so nothing is downloaded.
BENCH_DEVICE=cpu rehearses the same code on a tiny model.
"""

import copy
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.engine.trainer_step import Samples, learner_for, make_batch, our_backward, plain_backward, seconds
from benchmarks.services import reward_model
from benchmarks.support.report import REPEATS, row
from infra.errors import InputError
from infra.models.loading import best_device
from infra.settings.attention import AttentionName
from trainer.engine.forward.attention.self_test import check_kernels


class Size(NamedTuple):
    """The sizes of the model and of the work, for one kind of device."""

    model: dict[str, int]
    batches: list[tuple[int, int, int]]
    """Each has the number of groups of 8, a prompt's tokens and a response's tokens."""
    scored_samples: int
    tolerance: float
    """How far rounding may move a reward model's score."""


SIZES = {
    "cuda": Size(
        {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 16, "vocab_size": 151_936},
        batches=[(4, 256, 768), (2, 3584, 512)],
        scored_samples=2048,
        tolerance=0.25,
    ),
    "cpu": Size(
        {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 40_000},
        batches=[(2, 4, 12), (1, 600, 4)],
        scored_samples=40,
        tolerance=1e-4,
    ),
}


class Cost(NamedTuple):
    """The times and the peak memory of repeated steps on one batch."""

    seconds: list[float]
    peak_gb: float | None


def main() -> None:
    device = os.environ.get("BENCH_DEVICE", "cuda")
    if device not in SIZES:
        sys.exit(f"DEVICE must be cuda or cpu, not {device!r}")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if best_device().type != device:
        sys.exit(
            f"Nothing was measured, because torch {torch.__version__} finds no CUDA device. "
            "`make bench ONLY=gpu DEVICE=cpu` rehearses this benchmark on a tiny model."
        )
    size = SIZES[device]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(size), dtype=torch.float32).eval()
    print(
        f"{model.num_parameters() / 1e6:,.0f} million parameters on "
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}, "
        f"with torch {torch.__version__} and transformers {transformers.__version__}",
        file=sys.stderr,
    )
    compare_steps(model, size)
    compare_kernels(model, size)
    compare_reward_models(size)


def config_of(size: Size, **more: Any) -> transformers.Qwen3Config:
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": size.model["hidden_size"] // 16}
    return transformers.Qwen3Config(**size.model, **heads, tie_word_embeddings=True, **more)


def compare_steps(model: Any, size: Size) -> None:
    """Both sides keep fp32 weights and take AdamW's step. Only one is on the device at a time."""

    def ours() -> Callable[[Samples], None]:
        return partial(our_backward, learner_for(copy.deepcopy(model)))

    def plain() -> Callable[[Samples], None]:
        own = copy.deepcopy(model).to(best_device())
        return partial(plain_backward, own, optimizer=torch.optim.AdamW(own.parameters(), lr=0.0, fused=True))

    batches = [make_batch(*shape) for shape in size.batches]
    for shape, mine, theirs in zip(size.batches, costs(ours, batches), costs(plain, batches), strict=True):
        work = "Step on {} x 8 samples of {:,} + {:,} tokens".format(*shape)
        row(f"{work}, s", mine.seconds, "transformers", theirs.seconds)
        if mine.peak_gb and theirs.peak_gb:
            row(f"{work}, peak GB", [mine.peak_gb], "transformers", [theirs.peak_gb])


def compare_kernels(model: Any, size: Size) -> None:
    """Times the step on the longest samples with each value of `model.attention` that runs here."""

    def step_with(name: AttentionName) -> Callable[[Samples], None]:
        return partial(our_backward, learner_for(copy.deepcopy(model), name))

    batches, found = [make_batch(*size.batches[-1])], {}
    for name in (name for name in get_args(AttentionName) if name != "sdpa"):  # For this model, `auto` is `sdpa`.
        try:
            check_kernels(name, model.config, best_device())
        except InputError as error:
            print(f"Left out: {error}", file=sys.stderr)
        else:
            [found[name]] = costs(partial(step_with, name), batches)
    for name, cost in found.items():
        if name != "auto":
            row(f"The same step with `model.attention: {name}`, s", cost.seconds, "`auto`", found["auto"].seconds)


def costs(make_step: Callable[[], Callable[[Samples], None]], batches: list[Samples]) -> list[Cost]:
    on_cuda, step, found = best_device().type == "cuda", make_step(), []
    for batch in batches:
        seconds(step, batch)  # the first step chooses kernels and creates the optimizer's state
        if on_cuda:
            torch.cuda.reset_peak_memory_stats()
        times = [seconds(step, batch) for _ in range(REPEATS)]
        found.append(Cost(times, torch.cuda.max_memory_allocated() / 1e9 if on_cuda else None))
    del step
    gc.collect()
    torch.cuda.empty_cache()
    return found


def compare_reward_models(size: Size) -> None:
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unknown>", *reward_model.WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_input_names=["input_ids", "attention_mask"]
    )
    config = config_of(size, num_labels=1, pad_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        model.to(torch.bfloat16).save_pretrained(folder)
        del model
        ours, plain = reward_model.compare(folder, size.scored_samples, size.tolerance)
    row("`model` on mixed lengths, samples a second", ours, "transformers", plain)
