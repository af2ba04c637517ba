"""Talking to model servers: replicas, shared limits, outages."""
