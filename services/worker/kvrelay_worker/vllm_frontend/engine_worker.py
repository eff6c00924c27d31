"""Wires together a worker that runs its own engine, and runs it until it is told to stop."""

import functools
import hashlib
import logging
import signal
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from kvrelay.errors import SetupError
from kvrelay.net.addresses import LOOPBACK, Address, reserve_ports
from kvrelay.net.network import Network
from kvrelay.v1.fleet_pb2 import HttpSettings, Worker
from kvrelay_worker import machines
from kvrelay_worker.ascend.decode_only import why_no_prefill
from kvrelay_worker.frontend.lifecycle import run_front_end
from kvrelay_worker.frontend.local_engines import LocalEngines, serving_probes
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient
from kvrelay_worker.settings import WorkerSettings
from kvrelay_worker.start_notice import StartNotice
from kvrelay_worker.vllm_frontend import launch
from kvrelay_worker.vllm_frontend.engine_backend import EngineBackend
from kvrelay_worker.vllm_frontend.follower import follow
from kvrelay_worker.vllm_frontend.front_end_processes import run_in_processes
from kvrelay_worker.vllm_frontend.interceptor import Interceptor

log = logging.getLogger(__name__)

# The flags that shape a decode worker's answers. A prefill worker never applies them, so it may
# well have been started without them.
_ANSWER_FLAGS = (
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
    *("trust_request_chat_template", "response_role", "return_tokens_as_token_ids"),
    *("enable_auto_tool_choice", "tool_call_parser", "tool_server", "reasoning_parser"),
    *("exclude_tools_when_tool_choice_none", "enable_prompt_tokens_details", "middleware"),
    *("enable_force_include_usage", "generation_config", "override_generation_config"),
    *("logits_processors", "max_logprobs", "logprobs_mode", "enable_prompt_embeds"),
)


async def serve(
    settings: WorkerSettings, model: str, vllm_flags: Sequence[str], notice: StartNotice
) -> None:
    _interrupt_on_signals()
    args = launch.parse_flags(model, vllm_flags)
    if args.headless:
        notice.withdraw()
        launch.prepare_engine(args, settings.role, settings.connector)
        follow(args, settings)
        return
    count = machines.num_local_engines(args)
    engines = LocalEngines(count)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(notice.until(lambda: engines.have_joined))
        if port := args.data_parallel_supervisor_port:
            address = Address(settings.connector.host, port)
            await stack.enter_async_context(serving_probes(address, engines))
        if min(count, args.api_server_count or 1) == 1:
            await _serve_engines(settings, args, engines, first=0)
            return
        log.info("each of the %d engines here gets a front end of its own", count)
        shares_experts = launch.has_experts(args, settings.connector)
        launch.bind_to_loopback_unless_spanning(args, settings.connector)
        if args.data_parallel_rpc_port is None and not machines.spans_machines(args):
            # With vLLM's fixed port, two workers on one machine would collide.
            (args.data_parallel_rpc_port,) = reserve_ports(LOOPBACK, 0)
        num_ranks = args.tensor_parallel_size * args.pipeline_parallel_size
        front_ends = [
            functools.partial(
                _serve_in_own_process,
                settings.for_own_front_end(index, num_ranks),
                machines.as_own_server(args, index, shares_experts),
                engines,
                first=index,
            )
            for index in range(count)
        ]
        await run_in_processes(settings.role, front_ends, engines)


def _interrupt_on_signals() -> None:
    """Loading blocks the loop, so only an exception can interrupt it."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)


async def _serve_in_own_process(
    settings: WorkerSettings, args: Namespace, engines: LocalEngines, first: int
) -> None:
    _interrupt_on_signals()
    Path(settings.connector.control_dir).mkdir(mode=0o700)
    launch.load_plugins(args)
    await _serve_engines(settings, args, engines, first)


async def _serve_engines(
    settings: WorkerSettings, args: Namespace, engines: LocalEngines, first: int
) -> None:
    """Runs one front end, for the engines that `args` start. They are `engines` from `first` on."""
    connector = settings.connector
    launch.prepare_engine(args, settings.role, connector)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        engine = await enter(launch.start_engine(args, connector))
        interceptor = Interceptor(engine, Path(connector.control_dir))
        app = await enter(launch.openai_app(args, interceptor))
        interceptor.adapters.served = app.state.openai_serving_models
        prefills = PrefillClient(settings.prefill_timeout_seconds, connector.network())
        await enter(aclosing(prefills))
        served = _describe(args, interceptor)
        served.failure_domain = _failure_domain(engine.vllm_config, engines)
        served.why_role_is_fixed = _why_role_is_fixed(settings.role, engine.vllm_config)
        _check_no_prefill(settings, engine.vllm_config)
        keys = Network(tuple(filter(None, args.api_key or [envs.VLLM_API_KEY])))
        backends = [
            EngineBackend(settings, interceptor, index, app, prefills, served, keys)
            for index in range(engine.vllm_config.parallel_config.data_parallel_size_local)
        ]
        envs.enable_envs_cache()  # As vLLM's engine does. Some are read for every token.
        await run_front_end(settings, backends, engines, first)


def _describe(args: Namespace, interceptor: Interceptor) -> Worker:
    return Worker(
        models=args.served_model_name or [args.model],
        max_model_len=interceptor.engine.model_config.max_model_len,
        http=HttpSettings(
            **{f.name: getattr(args, f.name) for f in HttpSettings.DESCRIPTOR.fields}
        ),
        may_store_responses=envs.VLLM_ENABLE_RESPONSES_API_STORE,
        answer_flags=_answer_flags(args),
    )


def _failure_domain(config: VllmConfig, engines: LocalEngines) -> str:
    """A name that is equal for workers that die together.

    The engines of one command do, and so do all that share a model's experts.
    """
    parallel = config.parallel_config
    if config.model_config.is_moe and parallel.data_parallel_size > engines.count:
        return f"{parallel.data_parallel_master_ip}:{parallel.data_parallel_rpc_port}"
    return engines.name


def _answer_flags(args: Namespace) -> dict[str, str]:
    """A short hash of each flag that shapes answers, so that workers' flags can be compared."""
    values = {name: getattr(args, name) for name in _ANSWER_FLAGS}
    # Only whether there is a key, since the hash of a weak one would give it away.
    values["api_key"] = bool(args.api_key or envs.VLLM_API_KEY)
    hashes = {name: hashlib.sha256(repr(value).encode()) for name, value in values.items() if value}
    return {name.replace("_", "-"): digest.hexdigest()[:8] for name, digest in hashes.items()}


def _check_no_prefill(settings: WorkerSettings, config: VllmConfig) -> None:
    if why := why_no_prefill(config):
        if settings.min_remote_tokens:
            raise SetupError(f"--min-remote-tokens can take no effect, since {why}")
        log.info("this worker hands every prompt off, and recomputes none, since %s", why)


def _why_role_is_fixed(role: str, config: VllmConfig) -> str:
    if why := why_no_prefill(config):
        return f"it must not compute a prompt, since {why}"
    if role == "prefill" and current_platform.device_type == "npu":
        return "vllm-ascend set it up for prefill alone; one that starts as decode can do both"
    return ""
