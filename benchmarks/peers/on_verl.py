"""Runs in verl's environment: its reward loop with two workers, on the same samples and the same function."""

import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

import numpy as np
import psutil
import ray
import torch
import verl
from hydra import compose, initialize_config_dir
from verl.experimental.reward_loop import RewardLoopManager

from benchmarks.support.processes import memory_of
from benchmarks.support.workload import JUDGED, PROMPT_TOKENS, latencies, token_ids


def batch_of(source: str, count: int) -> Any:
    ids = torch.from_numpy(token_ids(count))
    columns = {
        "data_source": [source] * count,
        "reward_model": [{"ground_truth": "e"}] * count,
        "extra_info": [{"seconds": seconds} for seconds in latencies(count)],
    }
    tensors = {
        "prompts": ids[:, :PROMPT_TOKENS],
        "responses": ids[:, PROMPT_TOKENS:],
        "attention_mask": (ids > 0).long(),
    }
    return verl.DataProto.from_dict(tensors, {name: np.array(values, dtype=object) for name, values in columns.items()})


def one_by_one(data: Any) -> list[Any]:
    """Each has tensors of its own, as in verl's agent loop. A slice would be sent with the whole batch's storage."""
    return [data.select_idxs([place]) for place in range(len(data))]


def batch_rate(data: Any) -> float:
    began = time.perf_counter()
    manager.compute_rm_score(data)
    return len(data) / (time.perf_counter() - began)


def streaming_rate(singles: list[Any]) -> float:
    began = time.perf_counter()
    ray.get([random.choice(manager.reward_loop_workers).compute_score.remote(single) for single in singles])
    return len(singles) / (time.perf_counter() - began)


with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
    function = [f"reward.custom_reward_function.{key}" for key in (f"path={sys.argv[2]}", "name=compute_score")]
    config = compose("ppo_trainer", [f"actor_rollout_ref.model.path={sys.argv[1]}", "reward.num_workers=2", *function])
ray.init(num_cpus=2, include_dashboard=False)
manager = RewardLoopManager(config)
streaming_rate(one_by_one(batch_of("trivial", 1)))
results = {"first_score_at": time.time()}

batch_rate(batch_of("trivial", 512))
idle = [time.sleep(0.005) or 1000 / streaming_rate([single]) for single in one_by_one(batch_of("trivial", 500))]
results |= {"median": np.median(idle[50:]), "p99": np.percentile(idle[50:], 99)}
workers = [p.pid for p in psutil.Process().children(recursive=True) if "RewardLoopWorker" in " ".join(p.cmdline())]
results |= {"worker_memory": memory_of(workers) / 2, "memory": memory_of([os.getpid()])}
for source, count in (("trivial", 2048), ("cpu", 2048), ("judge", JUDGED)):
    results[f"{source} batch"] = batch_rate(batch_of(source, count))
results["trivial streaming"] = streaming_rate(one_by_one(batch_of("trivial", 2048)))
print("\nRESULT", json.dumps(results))
