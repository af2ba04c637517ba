"""The host memory that a rank needs while the trainer loads under FSDP2, on real ranks on the CPU. This needs Linux."""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.support.report import row
from benchmarks.support.workload import MODEL
from infra.processes import give_back_free_memory
from infra.settings.schema import RolloutSettings, TrainerSettings
from trainer.engine.model import TrainedModel
from trainer.engine.parallel.environment import rank_environment
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.settings import EngineSettings

RANKS = 4
SIZES = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 28, "vocab_size": 49_152}
"""381 million parameters in about the proportions of Qwen2.5-7B."""
TINY = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 49_152}
CASES: dict[str, dict[str, Any]] = {
    "all weights": {},
    "from a checkpoint": {},
    "with a reference model": {"kl": 0.1},
    "LoRA": {"lora": {"rank": 16}},
}


def save_model(folder: Path, sizes: dict[str, int]) -> None:
    """Saves a model in bf16, and a checkpoint of its training in fp32. Their values do not matter."""
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("qwen2", num_attention_heads=6, num_key_value_heads=1, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {name: torch.full(p.shape, 0.01, dtype=p.dtype) for name, p in model.named_parameters()}
    model.save_pretrained(folder, state_dict=dict(tensors))  # transformers empties the dictionary.
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    (folder / "checkpoint").mkdir()
    for number, suffix in enumerate(("", "/exp_avg", "/exp_avg_sq")):
        state = {name + suffix: tensor.float() for name, tensor in tensors.items()}
        save_file(state, folder / f"checkpoint/{number}.safetensors")


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def load(folder: Path, name: str, case: str, ranks: Ranks) -> dict[str, float]:
    """Returns by how much loading raises the peak of resident memory, and the sizes of the shard and of a layer."""
    trainer = TrainerSettings(steps=1, parallel="fsdp", **CASES[case])
    checkpoint = folder / name / "checkpoint"
    settings = EngineSettings(
        model=str(folder / name),
        output=folder / "output",
        rollout=RolloutSettings(),
        trainer=trainer,
        checkpoint=checkpoint if case == "from a checkpoint" else None,
    )
    give_back_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = megabytes("VmRSS")
    state = TrainedModel(settings, ranks)
    peak, learner = megabytes("VmHWM") - before, state.learner
    weights = [p for policy in (learner.policy, *state._references.values()) for p in policy.parameters()]
    moments: list[Any] = [
        tensor for each in learner.optimizer.state.values() for tensor in each.values() if tensor.dim()
    ]
    shard = sum(tensor.to_local().nbytes for tensor in [*moments, *weights])
    layer = 4 * sum(p.numel() for p in learner.policy.layers()[0].parameters())
    return {"peak": peak, "shard": shard / 1e6, "layer": layer / 1e6}


def measure(folder: Path) -> None:
    """Run as each rank. A tiny model is loaded first, so that the libraries' own memory is not counted."""
    ranks, found = Ranks(), {}
    load(folder, "tiny", "LoRA", ranks)
    for case in CASES:
        gc.collect()
        found[case] = load(folder, "model", case, ranks)
    (folder / f"{ranks.rank}.json").write_text(json.dumps(found))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        save_model((folder := Path(name)) / "model", SIZES)
        save_model(folder / "tiny", TINY)
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", __name__, name]
        ranks = [subprocess.Popen(command, env=variables | rank_environment(n, RANKS, name)) for n in range(RANKS)]
        if any([process.wait() for process in ranks]):  # noqa: C419
            sys.exit("a rank has failed")
        results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    for case in CASES:
        own = [result[case] for result in results]
        limits = [1.5 * each["shard"] + each["layer"] for each in own]
        row(f"A rank's peak MB while loading, {case}", [each["peak"] for each in own], "1.5 shards and a layer", limits)


if __name__ == "__main__":
    measure(Path(sys.argv[1]))
