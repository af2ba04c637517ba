"""What the benchmarks share: their workloads, their processes, and the printing of results."""
