"""Loading and running language models. Samplers and the trainer share this code, so their log-probabilities agree.

`pretrained`, `support`, `chat`, `template`, `vllm_flags` and `forward.attention` do not import torch, so roles without
a model can use them.
"""
