"""The engine process: both sides of a handoff, and their network calls. It imports no vLLM."""
