# GSM8K with a calculator. See README.md beside this file.
run: tools

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: {hub: openai/gsm8k, name: main, split: train}
  columns: {prompt: question, ground_truth: answer}
  max_prompt_tokens: 256

agents:
  solver:
    use: tools
    kwargs: {tools: [calculator], max_turns: 4, max_output: 200}

rollout:
  system_prompt: Solve the problem. Use the calculator for every calculation. End with the final number.
  group_size: 8
  max_new_tokens: 96 # for each reply
  max_length: 1024 # for the whole conversation

rewards:
  math: {use: math}
  calculator: {use: "rewards.py:used_the_calculator", weight: 0.2}

trainer:
  steps: 100
  groups_per_step: 4
  learning_rate: 2.0e-6
  micro_batch_tokens: 1536
