"""How the services reach each other: addresses, gRPC, tokens and TLS."""
