"""The role that turns trajectories into scores."""
