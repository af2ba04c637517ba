output: out
model: {name: ../1/model}
data:
  train:
    - {file: sums.jsonl, weight: 3, data_source: sums, columns: {ground_truth: answer}}
    - {file: games.jsonl, weight: 1, data_source: games}
  eval: eval.jsonl
  shuffle: false
rollout: {group_size: 4, max_new_tokens: 4, agent: branching}
agents:
  branching: "agents.py:branching"
  game: {use: gym, kwargs: {env: "agents.py:Game", on_error: -1}}
rewards:
  letters: "rewards.py:letters"
  outcome: environment
  brief: "rewards.py:brief"
  truth: {use: "rewards.py:truth", pool: trial}
scoring:
  pools: {trial: {shadow: true}}
trainer:
  steps: 5
  groups_per_step: 2
  learning_rate: 0.05
  checkpoint_every: 2
  lookahead: 1
  max_staleness: 3
  credit: turn
  discount: 0.5
