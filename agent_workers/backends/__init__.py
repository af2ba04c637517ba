"""What generates tokens: a transformers model in the worker, or vLLM servers."""
