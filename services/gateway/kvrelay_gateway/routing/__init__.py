"""Chooses the workers for a request from a snapshot of the fleet, without any I/O."""
