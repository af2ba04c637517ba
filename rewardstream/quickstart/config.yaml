# Teaches a small model to pick the right number out of a sentence, on a laptop's CPU.
# Paths are relative to this file. Any key can be changed for one run: rewardstream run config.yaml trainer.steps=5
run: quickstart
output: runs/quickstart
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl
  eval: eval.jsonl # held out, and answered greedily before the first step and after the last

rollout:
  group_size: 8 # samples for each prompt
  max_new_tokens: 6

rewards:
  correct: {use: "rewards.py:correct", weight: 1.0}
  format: {use: "rewards.py:well_formed", weight: 0.5}

scoring:
  workers: 1

trainer:
  steps: 30
  groups_per_step: 8
  learning_rate: 1.0e-5
  max_staleness: 1 # sample the next batch while this one is trained on
