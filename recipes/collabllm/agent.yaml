- name: collabllm
  _target_: loop.CollabLoop
  futures: 3
  max_user_turns: 2
  timeout: 900
  max_characters: 80 # for a model that is too small to stop by itself
  request: {max_tokens: 300, temperature: 0.7}
  server: # the same as the judges' in config.yaml, so all three share one launched replica
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    replicas: 1
    devices: cpu
    args:
      - --max-model-len=2048
      - '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}'
