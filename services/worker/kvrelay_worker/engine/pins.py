"""Reads from one of vLLM's requests what a pin or a pull of its KV must know."""

import functools

from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.request import Request

from kvrelay.v1.control_pb2 import PinRequest, PullRequest
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.handoff.owner import Pin
from kvrelay_worker.kv.identity import adapter_digest, handoff_digest

# Cached, because resolving an adapter's path may call a hub.
_folder_of = functools.cache(get_adapter_absolute_path)


def new_pin(worker: Worker, request: Request, asked: PinRequest, num_tokens: int) -> Pin:
    """The Pin that a request asks for, of its first `num_tokens` tokens. It has no blocks yet."""
    return Pin(
        request.request_id,
        asked.handoff_id,
        digest_of(worker, request, num_tokens),
        num_tokens,
        asked.origin,
        parent_id(request.request_id),
        is_loan=bool(asked.min_cached_tokens),
        is_held=asked.is_held,
        spare_from=spare_from(asked),
    )


def spare_from(asked: PinRequest | PullRequest) -> int | None:
    """The token from which this engine's copy of the KV is spare. None if none of it is."""
    return asked.spare_from if asked.HasField("spare_from") else None


def digest_of(worker: Worker, request: Request, num_tokens: int) -> bytes:
    """The handoff digest of a request's first `num_tokens`, which may include generated ones."""
    lora = request.lora_request
    adapter = adapter_digest(_folder_of(lora.lora_path)) if lora else ""
    token_ids = request.all_token_ids[:num_tokens]
    media = [item for item in media_of(request) if item[1] < num_tokens]
    return handoff_digest(worker.identity, token_ids, request.cache_salt or "", adapter, media)


def media_of(request: Request) -> list[tuple[str, int, int]]:
    """A request's media: each item's hash, and the offset and length of its tokens."""
    items = request.mm_features or ()
    return [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in items]


def parent_id(request_id: str) -> str | None:
    """The parent of one of `n` child requests, which vLLM names INDEX_PARENT. Else None."""
    index, _, parent = request_id.partition("_")
    return parent if index.isdigit() else None
