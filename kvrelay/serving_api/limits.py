"""The sizes and times beyond which a request is refused. Each is above any real use."""

# A million-token prompt is about 8 MB.
MAX_BODY_BYTES = 64 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_JSON_DEPTH = 128
# Arrays and objects in a body. Each takes a worker some twenty times its bytes.
MAX_JSON_CONTAINERS = 1 << 20
# Up to this size, a body that is not strict JSON is left for vLLM to judge.
MAX_LOOSE_BODY_BYTES = 1 << 20
# Fields at any depth in a client's gRPC request. A list of token ids is one.
MAX_MESSAGE_FIELDS = 1 << 18
# A message to a worker holds a request's body and, in a migration, the journal of its stream.
MAX_MESSAGE_BYTES = 2 * MAX_BODY_BYTES
# Blocks in one handoff, over all cache groups. A million tokens take 62,500 blocks of 16 a group.
MAX_BLOCKS = 1 << 20

# For a request's line and headers, from the connection's start or from a later request's.
HEAD_DEADLINE_S = 30
# For the next part of a body, and for all of it.
BODY_STALL_S = 60
BODY_DEADLINE_S = 600
# For a client to read more of a response.
UNREAD_DEADLINE_S = 300
# Longer than clients and load balancers keep an idle connection, so that they close it first.
IDLE_DEADLINE_S = 650

# How many workers, of either role, may die under one request at the same point of its answer. Then
# it fails, so that a request that crashes its workers cannot crash them all.
MAX_LOST_WORKERS = 2
