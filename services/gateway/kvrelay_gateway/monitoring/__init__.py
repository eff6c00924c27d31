"""What the gateway tells operators: its access log, metrics, history and trends."""
