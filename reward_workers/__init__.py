"""Reward workers, the role that turns trajectories into scores.

A trajectory reaches the user's function through these files, and the result comes back the same way:

1. `worker.py` reads the trajectory from Redis, and later writes its score.
2. `scorer.py` asks each reward of the pool for a result, and then asks the manager for their total.
3. `hosting/runner.py` queues the sample for one reward, and sends it to a child process.
4. `hosting/executor.py`, in that process, calls the function in the style that `functions/styles.py` has chosen.
5. `combining.py` turns the results into the sample's score.
"""
