"""Prefill calls between workers: making them, avoiding bad peers, and room for their pins."""
