"""Starts vLLM and its OpenAI layer in this process."""

import contextlib
import dataclasses
import logging
import os
import random
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import msgspec
from vllm import envs
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.launchers.api_server import entry
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvrelay.default_model import DEFAULT_MODEL, DEFAULT_MODEL_REVISION
from kvrelay.errors import SetupError, whole_message
from kvrelay.net.addresses import LOOPBACK
from kvrelay.serving_api import server_flags, vllm_flags
from kvrelay_worker import machines, other_connectors, vllm_versions
from kvrelay_worker.ascend.defaults import apply_npu_defaults
from kvrelay_worker.settings import ConnectorSettings
from kvrelay_worker.vllm_patches import front_end, start_errors
from kvrelay_worker.vllm_patches.pacing import PACING_VARIABLE

log = logging.getLogger(__name__)

# The connector does both jobs whatever vLLM is told, but vllm-ascend picks its kernels by this.
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# vLLM would take nine tenths of a machine's memory, which leaves none for a second worker.
_CPU_KV_CACHE_BYTES = 2 << 30


def parse_flags(model: str, flags: Sequence[str]) -> Namespace:
    """Parses and checks vLLM's flags, and applies a worker's defaults. Raises SetupError."""

    def refuse(message: str) -> NoReturn:
        raise SetupError(f"vLLM's flags: {message}")

    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    cli_args = vllm_versions.cli_args()
    parser = cli_args.make_arg_parser(FlexibleArgumentParser(prog="kvrelay worker MODEL --"))
    parser.error = refuse
    parser.set_defaults(data_parallel_supervisor_port=None)  # No port is opened unasked.
    args: Namespace = parser.parse_args([f for f in flags if not _is_unset_switch(f, parser)])
    _check_server_flags(args, parser, flags)
    args.model = model
    # vLLM would look for this revision in another repository's configuration or tokenizer too.
    if model == DEFAULT_MODEL and not (args.revision or args.hf_config_path):
        args.revision = DEFAULT_MODEL_REVISION
        if args.tokenizer not in (None, model):
            args.tokenizer_revision = args.tokenizer_revision or "main"
    machines.serve_local_engines(args)
    if current_platform.is_cpu():
        _apply_cpu_defaults(args, parser, flags)
    try:
        load_plugins(args)
        cli_args.validate_parsed_serve_args(args)
        vllm_versions.validate_server_args(args)
    except (KeyError, TypeError, ValueError) as error:
        refuse(whole_message(error))
    return args


def load_plugins(args: Namespace) -> None:
    """Sets this process up for vLLM's logging flags, and for the parsers that flags name."""
    vllm_versions.configure_logging(args)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)


def has_experts(args: Namespace, settings: ConnectorSettings) -> bool:
    try:
        return bool(AsyncEngineArgs.from_cli_args(args).create_model_config().is_moe)
    except Exception as error:
        raise SetupError(why_not_started(args.model, settings, error)) from None


def _is_unset_switch(flag: str, parser: Any) -> bool:
    """Whether the flag is a --no-NAME that vLLM lacks, though it has --NAME.

    A configuration file's `name: false` becomes such a flag.
    """
    known = parser._option_string_actions
    flag = flag.replace("_", "-")
    return flag.startswith("--no-") and flag not in known and f"--{flag[5:]}" in known


def _check_server_flags(args: Namespace, parser: Any, flags: Sequence[str]) -> None:
    """Refuses the flags of vLLM's HTTP server that were given by an abbreviated name.

    The command has looked for them only by their full names.
    """
    changed = {
        name.replace("_", "-"): [str(value)]
        for name, value in vars(args).items()
        if value != parser.get_default(name)
    }
    server_flags.refuse_unsupported(changed, os.environ)
    server_flags.refuse_gateways(changed)
    spelled_out, _ = vllm_flags.take(flags, server_flags.OF_BOTH)
    for name in changed.keys() & server_flags.OF_BOTH - spelled_out.keys():
        raise SetupError(f"give vLLM's --{name} by its whole name")
    if args.model_tag:
        raise SetupError(f"vLLM's flags: {args.model_tag} belongs to no flag")


def _apply_cpu_defaults(args: Namespace, parser: Any, flags: Sequence[str]) -> None:
    def untouched(name: str) -> bool:
        return bool(getattr(args, name) == parser.get_default(name))

    sized = not (untouched("kv_cache_memory_bytes") and untouched("gpu_memory_utilization"))
    if not sized and "VLLM_CPU_KVCACHE_SPACE" not in os.environ:
        args.kv_cache_memory_bytes = _CPU_KV_CACHE_BYTES
    # Compiling takes minutes on a CPU. But uncompiled, a second stage dies at its first request.
    if args.pipeline_parallel_size > 1:
        if args.enforce_eager:
            raise SetupError(
                "on a CPU, vLLM cannot run --pipeline-parallel-size with --enforce-eager"
            )
    elif untouched("compilation_config") and "--no-enforce-eager" not in flags:
        args.enforce_eager = True
    # Left to itself, every engine on a machine binds its threads to the same cores.
    if os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # One process fewer.


def prepare_engine(args: Namespace, role: str, settings: ConnectorSettings) -> None:
    """Gives vLLM's arguments kvrelay's connector, a seed, and an address."""
    _give_own_seed(args, settings.worker_id)
    if "VLLM_PLUGINS" in os.environ:  # The ranks need it, whichever others are allowed.
        os.environ["VLLM_PLUGINS"] += ",kvrelay"
    os.environ[PACING_VARIABLE] = "1"
    os.environ[start_errors.FILE_VARIABLE] = str(_start_error_file(settings))
    _add_connector(args, role, settings)
    if args.enable_sleep_mode and current_platform.is_cuda_alike():
        # Recipes set it for this allocator. No route that reaches a worker can put it to sleep.
        log.info("--enable-sleep-mode turns on only its allocator: a worker never sleeps")
        args.enable_sleep_mode = False
        args.enable_cumem_allocator = True
    try:
        apply_npu_defaults(args, current_platform.device_type, AsyncEngineArgs)
    except Exception as error:  # It is the first to read the model's configuration.
        raise SetupError(why_not_started(args.model, settings, error)) from None
    bind_to_loopback_unless_spanning(args, settings)


def bind_to_loopback_unless_spanning(args: Namespace, settings: ConnectorSettings) -> None:
    if machines.spans_machines(args):
        os.environ.setdefault("VLLM_HOST_IP", settings.advertise_host)
    else:  # vLLM's own sockets have no guard.
        os.environ.setdefault("VLLM_HOST_IP", LOOPBACK)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _add_connector(args: Namespace, role: str, settings: ConnectorSettings) -> None:
    theirs: list[other_connectors.Connector] = []
    if args.kv_transfer_config:
        theirs.append(dataclasses.asdict(args.kv_transfer_config))
    if (size_gib := args.kv_offloading_size) is not None:
        backend = args.kv_offloading_backend
        is_simple = envs.VLLM_USE_SIMPLE_KV_OFFLOAD
        theirs.append(other_connectors.offloading_connector(backend, size_gib, is_simple))
    tier_gib = settings.tier_gib or other_connectors.tier_bytes(theirs) / (1 << 30)
    # The front end keeps pins under the cap, by making prompts wait before they are computed.
    settings = msgspec.structs.replace(settings, max_pinned_fraction=1.0, tier_gib=tier_gib)
    if other_connectors.wants_checksums(theirs):
        if settings.verify not in ("auto", "full"):
            raise SetupError(f"enable_kv_checksum asks for --verify full, not {settings.verify}")
        settings = msgspec.structs.replace(settings, verify="full")
    ours = {
        "kv_connector": "KVRelayConnector",
        "kv_connector_module_path": "kvrelay_worker.engine.connector",
        "kv_role": _KV_ROLES[role],
        "kv_connector_extra_config": msgspec.to_builtins(settings),
        # Under "recompute" the front end would never hear of a failure, nor try another worker.
        "kv_load_failure_policy": "fail",
    }
    combined, replaced = other_connectors.combine(ours, theirs)
    if replaced:
        log.info("kvrelay's connector replaces %s and its settings", " and ".join(replaced))
    args.kv_transfer_config = KVTransferConfig(**combined)
    args.kv_offloading_size = None


@contextlib.asynccontextmanager
async def start_engine(args: Namespace, settings: ConnectorSettings) -> AsyncIterator[EngineClient]:
    """Runs vLLM's engine for the length of the block. Raises SetupError if it does not start."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            engine = await stack.enter_async_context(entry.build_async_engine_client(args))
        except Exception as error:
            raise SetupError(why_not_started(args.model, settings, error)) from None
        if not args.enable_mm_embeds:
            front_end.refuse_media_embeddings(engine)
        front_end.keep_media_in_front_end(engine)
        yield engine


def _give_own_seed(args: Namespace, worker_id: str) -> None:
    """Gives the engine a seed of its own, or engines would repeat draws within one answer."""
    # Every rank of one engine samples, so all of its machines must draw alike.
    name = machines.shared_engine_name(args) or (args.seed and worker_id)
    if args.load_format != "dummy":  # Then the seed stands for the weights, so it must be equal.
        args.seed = random.Random(f"{args.seed} {name}" if name else None).getrandbits(31)


def _start_error_file(settings: ConnectorSettings) -> Path:
    return Path(settings.control_dir, "start-error")


def why_not_started(model: str, settings: ConnectorSettings, error: Exception) -> str:
    """A message for the user: the connector's own error if it left one, or else vLLM's."""
    if settings.error_file.exists():
        return settings.error_file.read_text()
    if _start_error_file(settings).exists():
        error = Exception(_start_error_file(settings).read_text())
    elif hasattr(error, "errors"):  # Pydantic's own text buries them in a dump of all the settings.
        causes = (cause["msg"].removeprefix("Value error, ") for cause in error.errors())
        error = Exception("\n".join(causes))
    return f"cannot load {model}: {whole_message(error)}"


@contextlib.asynccontextmanager
async def openai_app(args: Namespace, engine: EngineClient) -> AsyncIterator[Any]:
    """Yields vLLM's OpenAI layer over the engine, as an ASGI application with no server."""
    tasks = await engine.get_supported_tasks()
    app = entry.build_app(args, tasks, engine.model_config)
    front_end.drop_http_metrics(app)
    try:
        await entry.init_app_state(engine, app.state, args, tasks)
    except Exception as error:  # Such as an adapter or a chat template that does not load.
        raise SetupError(f"cannot serve {args.model}: {whole_message(error)}") from None
    # vLLM's error handlers expect uvicorn here. The worker watches `engine.errored` instead.
    app.state.server = SimpleNamespace(should_exit=False)
    async with app.router.lifespan_context(app):
        yield app
