"""What the sampler and the trainer must do alike for their log-probabilities to agree."""
