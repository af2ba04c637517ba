"""The project that `rewardstream init` writes. `config.yaml` and `rewards.py` are copied as they are."""
