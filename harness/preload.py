"""What a fork server does once, so that the programs forked from it need not."""

import contextlib
import functools
import importlib
import importlib.metadata
import logging
import sys
import warnings

_SERVICES = """
    kvrelay.cli.main
    kvrelay.cli.up
    kvrelay.client
    kvrelay.net.cluster_token
    kvrelay_gateway.command
    kvrelay_registry.command
    kvrelay_registry.redis_store
    kvrelay_worker.command
"""
# Some are not in every vLLM.
_VLLM = """
    vllm.entrypoints.launchers.api_server.entry
    vllm.entrypoints.anthropic.api_router
    vllm.entrypoints.openai.chat_completion.api_router
    vllm.entrypoints.openai.completion.api_router
    vllm.entrypoints.openai.responses.api_router
    vllm.entrypoints.scale_out.render.api_router
    vllm.v1.core.sched.scheduler
    vllm.v1.engine.async_llm
    vllm.v1.engine.core
    vllm.v1.executor.multiproc_executor
    vllm.v1.worker.cpu_worker
    vllm.v1.attention.backends.cpu_attn
    vllm.model_executor.layers.quantization.online.base
    vllm.model_executor.models.llama
"""
# Not the worker's front end, whose metrics a plain server would then show as its own.
_WORKER = """
    aiohttp.web
    kvrelay_worker.engine.connector
    kvrelay_worker.engine.plugin
"""


def for_services():
    """Prepares for a registry or a gateway, with no vLLM."""
    _import(_SERVICES)


def for_engines():
    """Prepares for any program that imports vLLM."""
    _read_entry_points_once()
    _skip_unchanged_log_levels()
    _import(_VLLM + _SERVICES + _WORKER)
    _override_kernels_once()
    # It looks for room for a title at its first call, and finds none once the variables change.
    importlib.import_module("setproctitle").getproctitle()
    # vLLM looks at a model class that is new to it in a fresh Python, to keep CUDA out of its own.
    sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda call: call()


def _import(names):
    for name in names.split():
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)


def _read_entry_points_once():
    """Each of an engine's many calls would read a file of every installed package."""
    importlib.metadata.entry_points = functools.partial(importlib.metadata.entry_points().select)


def _skip_unchanged_log_levels():
    """vLLM resets the level of each of its thousand loggers, and each reset visits them all."""
    set_level = logging.Logger.setLevel

    def set_if_changed(logger, level):
        if level != logger.level:
            set_level(logger, level)

    logging.Logger.setLevel = set_if_changed


def _override_kernels_once():
    """Each rank would search every module for Triton's kernels, to put the CPU's in their place."""
    platform = type(sys.modules["vllm.platforms"].current_platform)
    if hasattr(platform, "register_triton_kernel_overrides"):
        with warnings.catch_warnings(action="ignore"):  # It touches deprecated names too.
            platform.register_triton_kernel_overrides()
        platform.register_triton_kernel_overrides = staticmethod(lambda: None)
