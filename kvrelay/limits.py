"""The sizes beyond which a request is refused. Each is above any real use."""

# A million-token prompt is about 8 MB.
MAX_BODY_BYTES = 64 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_JSON_DEPTH = 128
# A gRPC message holds a request's body and, in a migration, the journal of its stream.
MAX_MESSAGE_BYTES = 2 * MAX_BODY_BYTES
# Blocks in one handoff, over all cache groups. A million tokens take 62,500 blocks of 16 a group.
MAX_BLOCKS = 1 << 20
