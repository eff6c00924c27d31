"""Each rank's process: describes vLLM's KV tensors, and stages those in device memory."""
