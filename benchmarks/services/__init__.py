"""Benchmarks of the reward workers, the gateway and the dashboard, without a trainer."""
