"""Changes to the engine client in a worker's front-end process."""

from typing import Any

from vllm.multimodal.cache import MultiModalProcessorOnlyCache


def skip_admission_check(engine: Any) -> None:
    """Leaves the check of vLLM's queue limits to the Interceptor, which runs it on arrival.

    The engine would check only after prefill, and maybe after the client has a token.
    """
    engine.check_admission = lambda *args, **kwargs: None


def refuse_media_embeddings(engine: Any) -> None:
    """vLLM allows them on every KV consumer, though they are meant for trusted clients only."""
    if media := engine.model_config.multimodal_config:
        media.enable_mm_embeds = False


def keep_media_in_front_end(engine: Any) -> None:
    """vLLM's front end forgets an item that it has sent to its engine, but prefill needs it too."""
    renderer = engine.renderer
    if renderer.mm_processor_cache is not None:
        cache = MultiModalProcessorOnlyCache(engine.model_config)
        if hasattr(renderer, "_mm_processor_cache"):
            renderer._mm_processor_cache = cache
        else:
            renderer.mm_processor.cache = cache
