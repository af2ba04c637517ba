"""The config: its keys, and how a file, the environment and arguments combine."""
