"""Running Redis and the roles as processes on this machine."""
