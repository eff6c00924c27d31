"""Which of vLLM's HTTP routes gateways relay to a decode worker, and why they refuse the others."""

import re
import zlib
from dataclasses import dataclass

from kvrelay.serving_api.openai_api import (
    CHAT,
    COMPLETIONS,
    LOAD_ADAPTER,
    MESSAGES,
    MODELS,
    OPENAPI,
    RESPONSES,
    UNLOAD_ADAPTER,
)


@dataclass(frozen=True)
class Route:
    """One of vLLM's HTTP routes that gateways relay."""

    # Its path. Any part that varies is in braces.
    name: str
    method: str = "POST"
    # It has the engine compute a prompt.
    generates: bool = False
    # Its body is a form with a file, and not JSON.
    is_form: bool = False
    # It needs no API key, since it says nothing of the fleet, and browsers send none.
    is_open: bool = False

    @property
    def needs_key_check(self) -> bool:
        """Whether it generates, but lies outside the paths that vLLM's own API key guards."""
        return self.generates and not self.name.startswith(("/v1/", "/inference/", "/cohere/"))


TOKENIZER_INFO = Route("/tokenizer_info", "GET")
_STORED = Route(RESPONSES + "/{id}", "GET")
_CANCEL = Route(RESPONSES + "/{id}/cancel")

_COHERE = "/cohere/v2/chat"
_GENERATING = (
    *(COMPLETIONS, CHAT, f"{CHAT}/batch", RESPONSES, MESSAGES, _COHERE, "/invocations"),
    *("/inference/v1/generate", "/generative_scoring", "/v1/systemone", "/v1/decisions"),
)
_OTHER_POSTS = (
    *("/tokenize", "/detokenize", f"{MESSAGES}/count_tokens", "/is_scaling_elastic_ep"),
    *(LOAD_ADAPTER, UNLOAD_ADAPTER),
    *(f"{path}/render" for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES, _COHERE)),
    *(f"{path}/derender" for path in (COMPLETIONS, CHAT)),
    # A worker has these only if its model can pool as well as generate.
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
_GETS = (
    *(MODELS, "/health_generate", "/kv_event_sources", "/server_info", "/is_sleeping"),
    *("/is_paused", "/weight_info", "/get_world_size", "/inference/v1/render_fingerprint"),
)
# A gateway asks for OPENAPI itself, and serves a document of its own in its place.
_OPEN_GETS = ("/version", OPENAPI)
_FORMS = ("/v1/audio/transcriptions", "/v1/audio/translations")

_BY_PATH = {
    route.name: route
    for route in (
        TOKENIZER_INFO,
        *(Route(path, generates=True) for path in _GENERATING),
        *(Route(path, generates=True, is_form=True) for path in _FORMS),
        *(Route(path) for path in _OTHER_POSTS),
        *(Route(path, "GET") for path in _GETS),
        *(Route(path, "GET", is_open=True) for path in _OPEN_GETS),
    )
}
# An attached worker puts the path in a URL, so no part may be "..", nor hold a "?".
_STORED_PATH = re.compile(RESPONSES + r"/(\w[\w.:-]*)(/cancel)?", re.ASCII)

_REASONS = {
    f"would change one engine's adapters; use {LOAD_ADAPTER}": ("/adapters",),
    "would clear one engine's cache; a new `cache_salt` gives a request a cold one": (
        *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"),
    ),
    "would stop one engine, whose blocks its peers may be reading; use `kvrelay drain`": (
        *("/sleep", "/wake_up", "/release_kv_cache_memory", "/pause", "/resume"),
        *("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status"),
    ),
    "would change one engine's weights, and so spoil its handoffs; start new workers": (
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/weight_checker"),
        *("/start_weight_update", "/start_draft_weight_update", "/update_weights"),
        *("/finish_weight_update", "/update_weight_version", "/collective_rpc"),
    ),
    "would change one engine's ranks; start or drain whole workers": (
        *("/scale_elastic_ep", "/fault_tolerance/apply", "/fault_tolerance/status"),
        *("/v1/fault_tolerance/apply", "/v1/fault_tolerance/status"),
    ),
    "would reach one engine's requests; to abort a request, close its connection": (
        *("/abort_requests", "/inference/v1/abort_requests"),
    ),
    "would profile one engine; attach a worker to a vLLM server, and ask that server": (
        *("/start_profile", "/stop_profile"),
    ),
    "needs a WebSocket, which a gateway does not relay": ("/v1/realtime",),
}
# For each route that is not relayed, the message that says why.
REFUSALS = {path: f"{path} {why}." for why, paths in _REASONS.items() for path in paths}


def relayed(path: str) -> Route | None:
    """The route that a path belongs to. None if gateways do not relay it."""
    if route := _BY_PATH.get(path):
        return route
    if stored := _STORED_PATH.fullmatch(path):
        return _CANCEL if stored[2] else _STORED
    return None


def stored_id(path: str) -> str:
    """The id of the stored response that a path names, or else ""."""
    return stored[1] if (stored := _STORED_PATH.fullmatch(path)) else ""


def response_id_prefix(worker_id: str) -> str:
    """How the ids of the responses that a worker stores begin, so that any gateway finds them."""
    return f"resp_{zlib.crc32(worker_id.encode()):08x}"
