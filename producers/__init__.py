"""The roles that feed the streams: prompts from data sets, and finished samples from clients."""
