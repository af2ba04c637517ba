# A 7B model on one machine with 8 GPUs of 80 GB. This has not been run: see README.md beside this file.
run: seven-b

model:
  name: Qwen/Qwen2.5-7B-Instruct

data:
  train: {hub: openai/gsm8k, name: main, split: train}
  eval: {hub: openai/gsm8k, name: main, split: test}
  columns: {prompt: question, ground_truth: answer}
  max_prompt_tokens: 1024

rollout:
  backend: vllm
  replicas: 4
  devices: [0, 1, 2, 3]
  workers: 2
  concurrency: 1024
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  group_size: 16
  max_new_tokens: 2048
  max_length: 3072

rewards:
  math: {use: math}

scoring:
  workers: 8

trainer:
  steps: 1000
  groups_per_step: 64
  max_staleness: 1
  max_dropped: 64

  loss: decoupled
  loss_kwargs: {clip_low: 0.2, clip_high: 0.28}
  mask_truncated: true
  minibatches: 4
  learning_rate: 1.0e-6
  warmup_steps: 10

  devices: [4, 5, 6, 7]
  parallel: fsdp
  gradient_checkpointing: true
  micro_batch_tokens: 16384

  eval_every: 50
  eval_samples: 4
  checkpoint_every: 20
  keep_checkpoints: 2
