"""What the services know of a fleet: its workers' roles, pairing, health and load."""
