"""The front-end process of a worker whose vLLM server is already running elsewhere."""
