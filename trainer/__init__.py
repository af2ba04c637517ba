"""The role that turns scored trajectories into new weights."""
