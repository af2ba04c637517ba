"""`rewardstream serve`, the HTTP API for scoring. Start reading at `routes.py`."""
