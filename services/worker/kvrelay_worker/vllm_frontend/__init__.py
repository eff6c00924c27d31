"""The front-end process of a worker that runs its own vLLM engine and OpenAI layer."""
