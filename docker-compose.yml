# The quickstart on CPUs. docs/deployment.md says how to run your own project.
#   docker compose up
#   docker compose scale reward_workers=4
name: rewardstream

x-environment: &environment
  REWARDSTREAM_REDIS__URL: redis://:${REDIS_PASSWORD:-change-me}@redis:6379
  REWARDSTREAM_OUTPUT: /runs/${RUN:-quickstart}
  REWARDSTREAM_RUN: ${RUN:-quickstart}
  GOMP_SPINCOUNT: "2000" # Idle threads must soon stop spinning on cores that other containers need.

# The weights go through a volume of the trainer and the agent workers, unless WEIGHTS_URL names an object store.
x-weights: &weights
  <<: *environment
  REWARDSTREAM_TRAINER__WEIGHTS_URL: ${WEIGHTS_URL:-file:///weights}

x-role: &role
  build: .
  environment: *environment
  env_file: [{path: .env, required: false}] # for HF_TOKEN, or a judge's API key
  depends_on:
    redis: {condition: service_healthy}
  user: "1000:1000"
  cap_drop: [ALL]
  init: true
  restart: on-failure:5 # a role exits with 0 when the run is done, and then stays down
  stop_grace_period: 15s

services:
  redis:
    image: redis:7.4
    user: redis
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:-change-me}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-change-me}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      timeout: 2s
      retries: 30
    volumes:
      - redis:/data
    cap_drop: [ALL]
    restart: on-failure

  producers:
    <<: *role
    command: [rewardstream, producer, config.yaml]

  agent_workers:
    <<: *role
    command: [rewardstream, agent-worker, config.yaml]
    environment: *weights
    volumes: ["weights:/weights:ro", "cache:/cache"]

  reward_workers:
    <<: *role
    command: [rewardstream, reward-worker, config.yaml]
    volumes: ["cache:/cache"]

  trainer:
    <<: *role
    command: [rewardstream, trainer, config.yaml]
    environment: *weights
    volumes: ["runs:/runs", "weights:/weights", "cache:/cache"]
    stop_grace_period: 10m # time to finish the step and save a checkpoint

  jobs:
    <<: *role
    command: [rewardstream, jobs, work, --until-done, config.yaml]
    volumes: ["runs:/runs", "cache:/cache"]
    stop_grace_period: 10m # time to finish the job

  # The HTTP API. It starts only when it is named: docker compose up server reward_workers
  server:
    <<: *role
    profiles: [server]
    command: [rewardstream, serve, config.yaml, --host, 0.0.0.0, --port, "8080"]
    env_file: [{path: tokens.env, required: false}] # the teams' tokens, which no other service sees
    ports: ["${SERVER_ADDRESS:-127.0.0.1:8080}:8080"]
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
      interval: 5s
      timeout: 4s
      start_period: 15s
    restart: unless-stopped
    stop_grace_period: 40s # time to finish the open requests

volumes:
  redis:
  runs: # the output folder
  weights:
  cache: # downloaded models, so that each is fetched once
