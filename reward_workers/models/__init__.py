"""The built-in `model`: a sequence-classification reward model, in the worker or on vLLM replicas."""
