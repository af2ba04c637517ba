"""Running a reward, or a manager, in child processes."""
