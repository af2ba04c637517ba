# vLLM generates on GPU 0, and the trainer has GPU 1. MODEL must be the config's model.name.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-environment: &environment
  REWARDSTREAM_ROLLOUT__BACKEND: vllm
  REWARDSTREAM_ROLLOUT__URLS: '["http://vllm:8000"]'

services:
  vllm:
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.32.0}
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --logprobs-mode, processed_logprobs]
    environment:
      VLLM_SERVER_DEV_MODE: "1" # This opens control routes that need no API key, so the port is not published.
      HF_HOME: /cache
      HOME: /tmp
      USER: vllm
    volumes:
      - copies:/copies:ro # the weights, under the same path as in the agent workers
      - cache:/cache
    depends_on:
      agent_workers: {condition: service_started} # Its image sets the owner of the volumes.
    user: "1000:1000"
    shm_size: 8gb
    restart: on-failure
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  producers:
    environment: *environment

  agent_workers:
    environment:
      <<: *environment
      REWARDSTREAM_TRAINER__WEIGHTS_CACHE: /copies
    volumes: ["copies:/copies"]

  trainer:
    environment: *environment
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  jobs:
    environment: *environment

volumes:
  copies:
