"""Writing text, for synthesis, serving and evaluation alike: on transformers, on vLLM, or behind a URL."""
