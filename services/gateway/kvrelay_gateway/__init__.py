"""The gateway relays HTTP and gRPC clients to decode workers; start reading at forward.py."""
