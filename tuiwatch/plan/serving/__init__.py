"""What a model takes when vLLM serves it."""
