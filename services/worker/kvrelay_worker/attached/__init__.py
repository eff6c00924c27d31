"""A worker in front of a vLLM server that is already running, with a connector of its own."""
