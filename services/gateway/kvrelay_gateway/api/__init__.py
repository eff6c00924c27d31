"""What clients see: the HTTP and gRPC servers, the status page, metrics and admission."""
