# CollabLLM at a size that runs on a CPU. README.md says what to change for a real run.
run: collabllm

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl # written by prepare.py

agents: agent.yaml

rollout:
  system_prompt: You help with maths. Reply in one or two short sentences, and ask if something is missing.
  group_size: 4
  max_new_tokens: 96

rewards:
  accuracy:
    use: rewards.py:accuracy
    weight: 1
    timeout: 900
    kwargs: &judge {max_characters: 80, request: {max_tokens: 150, temperature: 0}}
    server: &server
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      replicas: 1
      devices: cpu
      args:
        - --max-model-len=2048
        - '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}'
  interactivity: {use: "rewards.py:interactivity", weight: 1, timeout: 900, kwargs: *judge, server: *server}
  token_amount: {use: "rewards.py:token_amount", weight: -0.0001}
  # bleu: {use: "rewards.py:bleu", weight: 1, server: *server}
  # pass_rate: {use: "rewards.py:pass_rate", weight: 1, timeout: 300, concurrency: 2}

scoring:
  manager: collabllm

trainer:
  steps: 2
  groups_per_step: 2
  learning_rate: 1.0e-6
