"""The front-end process: serves WorkerService and steers each request. It imports no vLLM."""
