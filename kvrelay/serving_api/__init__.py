"""What kvrelay knows of vLLM's HTTP API: its routes, flags, errors and limits."""
