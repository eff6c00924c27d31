"""The vLLM adapter. Nothing outside this package imports vLLM or torch."""
