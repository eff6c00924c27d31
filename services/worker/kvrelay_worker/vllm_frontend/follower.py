"""Runs one machine's ranks of an engine whose scheduler and front end are on another machine."""

import contextlib
import logging
import os
import signal
import socket
import threading
from argparse import Namespace

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address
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

    def stop_after_leader(*_: object) -> None:
        log.info("going on until the leader has drained; signal again to stop at once")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        leader = Address(args.master_addr, args.master_port)
        threading.Thread(target=_stop_after, args=(leader,), daemon=True).start()

    signal.signal(signal.SIGTERM, stop_after_leader)
    log.info("following the engine at %s", args.master_addr)
    try:
        ranks.start_worker_monitor(inline=True)
    except KeyboardInterrupt:
        return
    finally:
        ranks.shutdown()
    if signal.getsignal(signal.SIGTERM) is stop_after_leader:
        raise SetupError("the engine has ended; its first machine's log may say why")


def _stop_after(leader: Address) -> None:
    """Waits on torch's store at that address, which hangs up only when the leader ends."""
    with contextlib.suppress(OSError), socket.create_connection(leader) as connection:
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
