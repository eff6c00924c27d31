"""How the services reach each other: addresses, gRPC, pipes, tokens and TLS."""
