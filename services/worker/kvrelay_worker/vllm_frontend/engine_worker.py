"""Wires together a worker that runs its own engine, and runs it until it is told to stop."""

import signal
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

from vllm import envs

from kvrelay.network import Network
from kvrelay.v1.fleet_pb2 import HttpSettings, Worker
from kvrelay_worker.frontend.lifecycle import run_front_end
from kvrelay_worker.frontend.prefill_client import PrefillClient
from kvrelay_worker.kv.identity import adapter_digest
from kvrelay_worker.settings import WorkerSettings
from kvrelay_worker.vllm_frontend import launch
from kvrelay_worker.vllm_frontend.engine_backend import EngineBackend
from kvrelay_worker.vllm_frontend.follower import follow
from kvrelay_worker.vllm_frontend.interceptor import Interceptor


async def serve(settings: WorkerSettings, model: str, vllm_flags: Sequence[str]) -> None:
    # Loading blocks the loop, so only an exception can interrupt it.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    args, connector = launch.parse_flags(model, vllm_flags), settings.connector
    launch.prepare_engine(args, settings.role, connector)
    if args.headless:
        follow(args, settings)
        return
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        engine = await enter(launch.start_engine(args, connector))
        interceptor = Interceptor(engine, Path(connector.control_dir))
        app = await enter(launch.openai_app(args, interceptor))
        prefills = PrefillClient(settings.prefill_timeout_seconds, connector.network())
        await enter(aclosing(prefills))
        served = _describe(args, model, interceptor)
        keys = Network(tuple(filter(None, args.api_key or [envs.VLLM_API_KEY])))
        backends = [
            EngineBackend(settings, interceptor, index, app, prefills, served, keys)
            for index in range(engine.vllm_config.parallel_config.data_parallel_size_local)
        ]
        await run_front_end(settings, backends)


def _describe(args: Namespace, model: str, interceptor: Interceptor) -> Worker:
    adapters = {name: adapter_digest(a.lora_path) for name, a in interceptor.adapters.items()}
    return Worker(
        models=[*(args.served_model_name or [model]), *adapters],
        adapters=adapters,
        max_model_len=interceptor.engine.model_config.max_model_len,
        http=HttpSettings(
            **{f.name: getattr(args, f.name) for f in HttpSettings.DESCRIPTOR.fields}
        ),
        may_store_responses=envs.VLLM_ENABLE_RESPONSES_API_STORE,
    )
