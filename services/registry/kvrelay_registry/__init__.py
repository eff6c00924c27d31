"""The registry: who is in the fleet, and which handoffs are live."""
