"""Holds only `connector`, the module path by which vLLM's users name kvrelay's connector."""
