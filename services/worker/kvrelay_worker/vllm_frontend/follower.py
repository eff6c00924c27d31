"""Runs one machine's ranks of an engine whose scheduler and front end are on another machine."""

import logging
import math
import signal
from argparse import Namespace

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from kvrelay.errors import SetupError
from kvrelay_worker.settings import WorkerSettings
from kvrelay_worker.vllm_frontend.launch import why_not_started

log = logging.getLogger(__name__)


def follow(args: Namespace, settings: WorkerSettings) -> None:
    """Runs this machine's ranks until one ends. Raises SetupError, unless it was told to stop."""
    try:
        # With the leader's usage context, vLLM's defaults come out as the leader's.
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
            UsageContext.OPENAI_API_SERVER, headless=True
        )
        ranks = MultiprocExecutor(config, monitor_workers=False)
    except Exception as error:
        raise SetupError(why_not_started(args.model, settings.connector, error)) from None

    def stop_after_leaders_drain(*_: object) -> None:
        log.info("going on for up to %g s; signal again to stop at once", settings.drain_seconds)
        for number in signal.SIGTERM, signal.SIGALRM:
            signal.signal(number, signal.default_int_handler)
        signal.alarm(math.ceil(settings.drain_seconds) or 1)

    signal.signal(signal.SIGTERM, stop_after_leaders_drain)
    log.info("following the engine at %s", args.master_addr)
    try:
        ranks.start_worker_monitor(inline=True)
    except KeyboardInterrupt:
        return
    finally:
        ranks.shutdown()
    if signal.getsignal(signal.SIGTERM) is stop_after_leaders_drain:
        raise SetupError("the engine has ended; its first machine's log may say why")
