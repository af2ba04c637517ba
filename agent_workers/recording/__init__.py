"""What a rollout records of the policy's replies: their messages, their token ids, and their order."""
