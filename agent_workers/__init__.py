"""The role that turns prompts into trajectories."""
