"""Reading the samples, failures, shadow scores and metrics that a run has stored."""
