"""The HTTP client, for the policy's replicas, judges, reward models, simulated users and `rewardstream serve`.

A request passes through three layers. `router` chooses a replica and keeps to the rate limits, `transport` makes one
attempt, and `retries` decides what the response means and whether to try again.
"""
