"""Turns a peer's PrefillRequest into vLLM's arguments, and vLLM's errors into refusals."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from kvrelay.v1.worker_pb2 import PrefillRequest
from kvrelay_worker.frontend.backend import EngineRefusal
from kvrelay_worker.vllm_frontend import media
from kvrelay_worker.vllm_frontend.interceptor import Interceptor


def prompt_of(request: PrefillRequest) -> dict[str, Any]:
    prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": list(request.token_ids)}
    if request.cache_salt:
        prompt["cache_salt"] = request.cache_salt
    return prompt | (media.unpack(list(request.media)) if request.media else {})


def options_of(
    request: PrefillRequest,
    handoff_id: str,
    interceptor: Interceptor,
    engine_index: int,
    on_end: contextlib.ExitStack,
) -> dict[str, Any]:
    """The arguments of `generate` beside the prompt and its parameters. Raises EngineRefusal."""
    adapter = interceptor.adapters.use_same(request.adapter, on_end) if request.adapter else None
    return {
        "request_id": f"prefill-{handoff_id}",
        "priority": request.priority,
        "lora_request": adapter.request if adapter else None,
        "data_parallel_rank": engine_index,
    }


@contextlib.contextmanager
def refusing(engine: Any) -> Iterator[None]:
    """Raises any error as an EngineRefusal, with the status that vLLM would have answered."""
    try:
        yield
    except EngineRefusal:
        raise
    except Exception as error:
        if engine.errored:
            raise EngineRefusal(502, "its engine has died") from error
        refusal = create_error_response(error).error
        raise EngineRefusal(refusal.code, refusal.message) from error
