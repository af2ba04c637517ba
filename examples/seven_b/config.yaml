# A 7B model on one machine with 8 GPUs of 80 GB. This has not run on a GPU: see README.md beside this file.
run: seven-b

model:
  name: Qwen/Qwen2.5-7B-Instruct
  attention: sdpa  # the trainer's kernel; or flash_attention_2, or flash_attention_3 on Hopper

data:
  train: {hub: openai/gsm8k, name: main, split: train}
  eval: {hub: openai/gsm8k, name: main, split: test}
  columns: {prompt: question, ground_truth: answer}
  max_prompt_tokens: 1024

rollout:
  backend: vllm
  dtype: bfloat16  # for the published weights and for vLLM
  replicas: 4
  devices: [0, 1, 2, 3]
  workers: 2
  concurrency: 1536  # The two workers can hold all 3 x 64 x 16 rollouts that are out.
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
  lookahead: 2       # The prompts of three steps are out, and a step takes the groups that have finished.
  max_staleness: 16  # A step waits for a straggler only when it would get older than this.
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

  weights_url: file:///var/tmp/rewardstream-store  # for several machines: s3://BUCKET/seven-b
  weights_cache: /dev/shm/rewardstream

  eval_every: 50
  eval_samples: 4
  checkpoint_every: 20
  keep_checkpoints: 2
