"""The sizes beyond which a request is refused. Each is above any real use."""

# A million-token prompt is about 8 MB.
MAX_BODY_BYTES = 64 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_JSON_DEPTH = 128
# A body, with room for a stream's journal beside it.
MAX_MESSAGE_BYTES = 2 * MAX_BODY_BYTES
# In one handoff, over all cache groups. A million tokens in blocks of 16 take 62,500 in each.
MAX_BLOCKS = 1 << 20
