"""A whole fleet under load and seeded faults, with every answer compared to a plain server's."""
