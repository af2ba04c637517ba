"""Benchmarks of the trainer's engine, without Redis."""
