"""The engine process: vLLM's connector hooks, which it passes on to `handoff` and `rank`."""
