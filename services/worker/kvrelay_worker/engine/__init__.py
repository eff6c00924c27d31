"""The connector's hooks in vLLM's engine process. Users name `connector` by its module path."""
