output: out
model: {name: ./model}
data: {train: train.jsonl, shuffle: false}
rollout: {group_size: 4, max_new_tokens: 4}
rewards: {letters: "rewards.py:letters"}
trainer: {steps: 4, groups_per_step: 2, learning_rate: 0.05, checkpoint_every: 2}
