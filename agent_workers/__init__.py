"""The agent workers: the role that turns prompts into trajectories.

worker.py        reads prompts from Redis, and publishes trajectories
large_rows.py    puts a row's large values back for its rollouts
rollout.py       runs one agent loop for one sample
agents.py        loads the loops that the config names
loops/           the built-in loops
tools/           functions that the model may call
hosting/         stops a loop that takes too long, and runs users' blocking code
conversation.py  the object that a loop works with
gateway/         serves the policy over HTTP, to agents that have their own loop
recording/       samples a rollout's replies, and keeps their messages and token ids
trajectories.py  from a finished rollout to its trajectory
formatting/      from messages to token ids
replies/         from sampled token ids to text, thoughts and tool calls
generation.py    the interface of a generation backend
backends/        the backends
publications.py  follows the weights that the trainer publishes
downloads.py     gets those weights from `trainer.weights_url`
"""
