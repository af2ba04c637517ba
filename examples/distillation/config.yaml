# A fresh model learns the quickstart's task from the quickstart's trained model. See README.md beside this file.
run: distillation

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: quickstart/train.jsonl
  eval: quickstart/eval.jsonl

rollout:
  group_size: 1 # the teacher judges each token, so there is nothing to compare within a group
  max_new_tokens: 6

rewards:
  teacher: {use: teacher, kwargs: {name: ./quickstart/runs/quickstart/final}}
  correct: {use: "quickstart/rewards.py:correct", weight: 0} # only to watch the progress

trainer:
  steps: 40
  groups_per_step: 8
  learning_rate: 3.0e-5
  max_staleness: 0
