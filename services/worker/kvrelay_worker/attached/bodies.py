"""What becomes of a client's JSON on each leg of the two-step exchange. Pure."""

import json
from typing import Any

from kvrelay.addresses import is_wildcard
from kvrelay.openai_api import BYTES_PER_TOKEN
from kvrelay.reasons import LocalPrefill

Json = dict[str, Any]

TRANSFER = "kv_transfer_params"
# vLLM's own default limit. A longer list goes to it whole, to be refused.
_MAX_PROMPTS = 1024


def parse(body: bytes) -> Json | None:
    """Drops the client's transfer parameters. None if vLLM will refuse the body anyway."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(request, dict):
        return None
    for fields in request, request.get("vllm_xargs"):
        if isinstance(fields, dict):
            fields.pop(TRANSFER, None)
    return request


def encode(request: Json) -> bytes:
    return json.dumps(request).encode()


def split(request: Json) -> list[Json]:
    """One request for each prompt, since a reply holds only the first one's parameters."""
    prompts = request.get("prompt")
    if not _is_batch(prompts) or len(request["prompt"]) > _MAX_PROMPTS:
        return [request]
    return [request | {"prompt": prompt} for prompt in request["prompt"]]


def _is_batch(prompts: Any) -> bool:
    return isinstance(prompts, list) and set(map(type, prompts)) in ({str}, {list})


def local_reason(request: Json, min_remote_tokens: int) -> LocalPrefill | None:
    if request.get("prompt_embeds"):
        return LocalPrefill.PROMPT_EMBEDS
    if _has_media(request.get("messages")):
        return LocalPrefill.MEDIA
    logprobs = request.get("logprobs")  # A completion's 0 asks for them; a chat's false does not.
    echoes_logprobs = request.get("echo") and logprobs is not None and logprobs is not False
    if (
        echoes_logprobs
        or request.get("prompt_logprobs") is not None
        or request.get("max_tokens") == 0
    ):
        return LocalPrefill.PROMPT_LOGPROBS
    # Each choice would read the one handoff, and the first to finish would free it.
    if request.get("n") not in (None, 1) or request.get("use_beam_search"):
        return LocalPrefill.SEVERAL_CHOICES
    if _is_batch(request.get("prompt")):
        return LocalPrefill.SEVERAL_CHOICES
    # Where a prompt is cut can depend on max_tokens, which differs between the legs.
    if request.get("truncate_prompt_tokens") is not None:
        return LocalPrefill.TRUNCATED_PROMPT
    return LocalPrefill.SHORT_PROMPT if _guess_tokens(request) < min_remote_tokens else None


def _has_media(messages: Any) -> bool:
    contents = (m.get("content") for m in _list(messages) if isinstance(m, dict))
    parts = (part for content in contents for part in _list(content))
    return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _guess_tokens(request: Json) -> int:
    prompt = request.get("prompt")
    if isinstance(prompt, list):
        return len(prompt)
    text = prompt or [request.get("messages"), request.get("tools")]
    return len(str(text)) // BYTES_PER_TOKEN


def prefill_leg(request: Json) -> Json:
    leg = {k: v for k, v in request.items() if k not in ("stream_options", "min_tokens")}
    leg |= {"stream": False, "max_tokens": 1}
    if "max_completion_tokens" in leg:
        leg["max_completion_tokens"] = 1
    empty = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    return leg | {TRANSFER: {"do_remote_decode": True, "do_remote_prefill": False, **empty}}


def with_routable_host(params: Json, host: str) -> Json:
    """A server that listens on every address reports just that, which no peer can dial."""
    reported = params.get("remote_host")
    return params | {"remote_host": host} if not reported or is_wildcard(reported) else params


def offered_blocks(params: Json) -> int:
    blocks = _list(params.get("remote_block_ids"))
    return sum(len(group) if isinstance(group, list) else 1 for group in blocks)
