"""What gateways and workers agree on about HTTP."""

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MODELS = "/v1/models"

# A fixed list, because vLLM's /v1/ also holds routes that load adapters or keep state.
INFERENCE_ROUTES = frozenset({COMPLETIONS, CHAT, MODELS})

# With the value "always", the request is handed off however short or cached its prompt is.
HANDOFF_HEADER = b"x-kvrelay-handoff"

Headers = list[tuple[bytes, bytes]]
