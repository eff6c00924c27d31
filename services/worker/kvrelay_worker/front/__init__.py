"""The front end: the gRPC service that gateways and other workers call."""
