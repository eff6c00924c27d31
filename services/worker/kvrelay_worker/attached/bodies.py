"""Reads a client's JSON, and rewrites it for the prefill and the decode server. No I/O."""

import json
from typing import Any

from kvrelay.net.addresses import is_wildcard
from kvrelay.serving_api.openai_api import BYTES_PER_TOKEN, CHAT, COMPLETIONS
from kvrelay_worker.local_prefill import PromptFacts
from kvrelay_worker.transfer_params import TRANSFER

Json = dict[str, Any]

# The routes on which vLLM passes `kv_transfer_params` to its connector, and back.
HANDOFF_ROUTES = (COMPLETIONS, CHAT)
# vLLM's own default limit. A longer list goes to it whole, to be refused.
_MAX_PROMPTS = 1024


def parse(body: bytes) -> Json | None:
    """Parses a client's request, and drops its transfer parameters. None if vLLM will refuse it."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(request, dict):
        return None
    sampling = request.get("sampling_params")  # The route that takes tokens has vLLM's own.
    extra_args = sampling.get("extra_args") if isinstance(sampling, dict) else None
    for fields in request, request.get("vllm_xargs"), extra_args:
        if isinstance(fields, dict):
            fields.pop(TRANSFER, None)
    return request


def encode(request: Json) -> bytes:
    return json.dumps(request).encode()


def event_json(event: bytes) -> Json:
    """The JSON of a server-sent event. Empty for a comment or for `[DONE]`."""
    fields: Json = json.loads(event[5:]) if event.startswith(b"data: {") else {}
    return fields


def split(path: str, request: Json) -> list[Json]:
    """Splits a batch into one request for each prompt.

    The server's reply to a batch would hold only the first prompt's transfer parameters.
    """
    prompts = request.get("prompt")
    if path != COMPLETIONS or not _is_batch(prompts) or len(request["prompt"]) > _MAX_PROMPTS:
        return [request]
    return [request | {"prompt": prompt} for prompt in request["prompt"]]


def _is_batch(prompts: Any) -> bool:
    return isinstance(prompts, list) and set(map(type, prompts)) in ({str}, {list})


def facts(path: str, request: Json) -> PromptFacts:
    """What the decision to hand a request off depends on, as far as its JSON shows."""
    logprobs = request.get("logprobs")  # A completion's 0 asks for them; a chat's false does not.
    echoes_logprobs = bool(request.get("echo")) and logprobs is not None and logprobs is not False
    only_echoes = request.get("max_tokens") == 0
    wants_logprobs = echoes_logprobs or only_echoes or request.get("prompt_logprobs") is not None
    # Each choice would read the one handoff, and the first to finish would free it.
    has_choices = request.get("n") not in (None, 1) or bool(request.get("use_beam_search"))
    return PromptFacts(
        _guess_tokens(request),
        has_embeds=bool(request.get("prompt_embeds")),
        has_media=_has_media(request.get("messages")),
        wants_prompt_logprobs=wants_logprobs,
        has_separate_choices=has_choices or _is_batch(request.get("prompt")),
        is_truncated=request.get("truncate_prompt_tokens") is not None,
        is_other_route=path not in HANDOFF_ROUTES,
    )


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
    return max(2, len(str(text)) // BYTES_PER_TOKEN)  # Any text may be enough to hand off.


def for_prefill(request: Json) -> Json:
    """The request that has the prefill server compute the prompt, and keep its blocks."""
    fields = {k: v for k, v in request.items() if k not in ("stream_options", "min_tokens")}
    fields |= {"stream": False, "max_tokens": 1}
    if "max_completion_tokens" in fields:
        fields["max_completion_tokens"] = 1
    empty = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    return fields | {TRANSFER: {"do_remote_decode": True, "do_remote_prefill": False, **empty}}


def with_routable_host(params: Json, host: str) -> Json:
    """Replaces a missing or wildcard `remote_host`, which no peer can dial, with `host`."""
    reported = params.get("remote_host")
    return params | {"remote_host": host} if not reported or is_wildcard(reported) else params


def offered_blocks(params: Json) -> int:
    """How many blocks a prefill server's transfer parameters name, over all cache groups."""
    blocks = _list(params.get("remote_block_ids"))
    return sum(len(group) if isinstance(group, list) else 1 for group in blocks)
