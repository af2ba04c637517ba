"""What runs beside ours: the floor, RQ, and scripts for the environments of verl and TRL."""
