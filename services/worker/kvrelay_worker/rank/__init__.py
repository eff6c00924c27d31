"""Each rank's process: serves and pulls blocks. It imports no vLLM."""
