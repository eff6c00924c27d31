"""The worker: one vLLM engine, its front end, and the connector inside it."""
