"""Benchmarks of whole training runs, with all roles."""
