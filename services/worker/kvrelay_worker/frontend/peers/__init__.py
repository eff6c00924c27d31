"""Prefills between workers: asking and answering, avoiding bad peers, and room for their pins."""
