"""Carries requests to decode workers, and their responses back, over pipes."""
