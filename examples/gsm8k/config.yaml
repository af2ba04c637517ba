# GSM8K with the built-in `math` reward. See README.md beside this file.
run: gsm8k

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: {hub: openai/gsm8k, name: main, split: train}
  # `answer` is a worked solution that ends in `#### 72`, and `math` reads what follows the mark.
  columns: {prompt: question, ground_truth: answer}
  max_prompt_tokens: 256

rollout:
  system_prompt: Solve the problem step by step. End with the final number.
  group_size: 8
  max_new_tokens: 160

rewards:
  math: {use: math}

trainer:
  steps: 100
  groups_per_step: 4
  learning_rate: 2.0e-6
  max_staleness: 1
  micro_batch_tokens: 1536
