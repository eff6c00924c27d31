"""The gateway: the HTTP and gRPC front door of a fleet."""
