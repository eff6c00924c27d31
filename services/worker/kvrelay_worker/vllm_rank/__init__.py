"""A rank's code that needs torch: describes vLLM's KV tensors, and copies them via the host."""
