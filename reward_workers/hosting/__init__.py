"""Running a reward or a user's manager in child processes, so that a hang or a crash cannot take the worker down.

In the worker, `PoolRunners` has a `RewardRunner` for each reward, which queues that reward's requests. Each of a
runner's `RewardProcess` objects supervises one child over an `ExecutorConnection`. In the child, `child.py` passes the
worker's messages to a `RewardExecutor`.
"""
