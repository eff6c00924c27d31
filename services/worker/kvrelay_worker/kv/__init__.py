"""The KV cache as plain data: its layout, copy plans, checksums and digests."""
