"""Changes to the engine client and the OpenAI layer in a worker's front-end process."""

from typing import Any

from vllm.multimodal.cache import MultiModalProcessorOnlyCache


def skip_admission_check(engine: Any) -> None:
    """Leaves the check of vLLM's queue limits to the Interceptor, which runs it on arrival.

    The engine would check only after prefill, and maybe after the client has a token.
    """
    engine.check_admission = lambda *args, **kwargs: None


def check_admission_with(engine: Any, counts: Any, *args: Any, **kwargs: Any) -> None:
    """Runs the skipped check with `counts` in the engine's place, to get vLLM's own error."""
    type(engine).check_admission(counts, *args, **kwargs)


async def send_aborted(engine: Any, core_request: Any) -> None:
    """Gives the scheduler a request that ends as it arrives.

    Only so can a front end reach the scheduler's thread without waiting for a place in the batch.
    """
    core_request.abort_immediately = True
    await engine.engine_core.add_request_async(core_request)


def refuse_media_embeddings(engine: Any) -> None:
    """Turns off `enable_mm_embeds`, which vLLM turns on for every KV consumer.

    Embeddings are meant for trusted clients only.
    """
    if media := engine.model_config.multimodal_config:
        media.enable_mm_embeds = False


def keep_media_in_front_end(engine: Any) -> None:
    """Keeps processed media in the front end's cache, so that prefill can be sent them.

    vLLM's own cache forgets an item once it has sent it to its engine.
    """
    renderer = engine.renderer
    if renderer.mm_processor_cache is not None:
        cache = MultiModalProcessorOnlyCache(engine.model_config)
        if hasattr(renderer, "_mm_processor_cache"):
            renderer._mm_processor_cache = cache
        else:
            renderer.mm_processor.cache = cache


def drop_http_metrics(app: Any) -> None:
    """Takes out the middleware that times each request for vLLM's `http_` series.

    A worker does not export those: its gateway counts requests. Call it before the first request.
    """
    app.user_middleware = [
        one
        for one in app.user_middleware
        if not one.cls.__module__.startswith("prometheus_fastapi_instrumentator")
    ]
    app.middleware_stack = None  # vLLM has built it already. Starlette will again.
