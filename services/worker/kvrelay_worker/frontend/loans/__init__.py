"""Loans: handoffs of a prefix that a peer has cached. `engine/loans.py` pins them."""
