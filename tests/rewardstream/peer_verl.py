"""A script for verl's environment. verl's reward loop scores a batch, with the settings that it is given.

verl may have a network of its own, so the script starts the server.
"""

import atexit
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import ray
import verl
from hydra import compose, initialize_config_dir
from transformers import AutoTokenizer
from verl.experimental.reward_loop import RewardLoopManager

model, folder, serve, settings, responses = json.loads(sys.argv[1])
os.chdir(folder)
server = subprocess.Popen(serve, env=os.environ | {"PYTHONPATH": ""})
atexit.register(server.terminate)
with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
    config = compose("ppo_trainer", [f"actor_rollout_ref.model.path={model}", "reward.num_workers=2", *settings])
ray.init(num_cpus=2, include_dashboard=False)

tokenizer = AutoTokenizer.from_pretrained(model)
asked = tokenizer(["Go on."] * len(responses), return_tensors="pt")
answered = tokenizer(responses, padding=True, padding_side="right", return_tensors="pt")
mask = asked["attention_mask"].new_tensor(np.hstack([asked["attention_mask"], answered["attention_mask"]]))
columns = {
    "data_source": ["test"] * len(responses),
    "reward_model": [{"ground_truth": "7"}] * len(responses),
    "extra_info": [{"index": index} for index in range(len(responses))],
}
data = verl.DataProto.from_dict(
    {"prompts": asked["input_ids"], "responses": answered["input_ids"], "attention_mask": mask},
    {name: np.array(values, dtype=object) for name, values in columns.items()},
)
scored = RewardLoopManager(config).compute_rm_score(data)
result = {"rewards": scored.batch["rm_scores"].sum(-1).tolist(), "failed": scored.non_tensor_batch["failed"].tolist()}
print("\nRESULT", json.dumps(result))
