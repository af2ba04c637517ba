"""`rewardstream dashboard`: a read-only page on a run, and its metrics for Prometheus."""
