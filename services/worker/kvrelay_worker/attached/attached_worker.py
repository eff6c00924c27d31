"""Wires an attached worker together. It needs neither vLLM nor torch."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from urllib.parse import urlsplit

from kvrelay.addresses import is_loopback, parse_addresses
from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.tasks import until_first
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, Layout, Member, ModelIdentity, Worker
from kvrelay_worker.attached.json_prompt import AttachedDecodeApp
from kvrelay_worker.attached.server_backend import AttachedPrefillService
from kvrelay_worker.attached.vllm_server import Description, VllmServer
from kvrelay_worker.frontend.lifecycle import (
    WorkerSettings,
    drain_on_signal,
    open_front,
    open_metrics,
    open_prefiller,
)
from kvrelay_worker.frontend.service import DecodeService
from kvrelay_worker.frontend.vitals import Vitals
from kvrelay_worker.frontend.worker_status import Tally
from kvrelay_worker.kv.identity import config_digest

log = logging.getLogger(__name__)

_HEALTH_INTERVAL_S = 1.0
_HEALTH_FAILURES = 3


async def serve(settings: WorkerSettings, url: str) -> None:
    tally = settings.new_tally()
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(contextlib.aclosing(VllmServer(url)))
        vitals = Vitals(silent_s=server.silent_s)
        service: AttachedPrefillService | DecodeService
        if settings.role == "prefill":
            host = urlsplit(url).hostname or ""
            routable = settings.connector.advertise_host if is_loopback(host) else host
            service = AttachedPrefillService(
                server, routable, tally, settings.connector.peer_timeout_seconds
            )
        else:
            prefiller = await stack.enter_async_context(open_prefiller(settings))
            app = AttachedDecodeApp(
                server, prefiller, tally, settings.min_remote_tokens, settings.recomputes
            )
            service = DecodeService(app, tally, vitals)
        front = await stack.enter_async_context(open_front(settings, service, tally, vitals))
        connector = settings.connector
        replicas = open_replicas(parse_addresses(connector.registry), connector.network())
        membership = Membership(await stack.enter_async_context(replicas))
        worker = Worker()
        metrics = open_metrics(settings, lambda: [Member(worker=worker, status=tally.status())])
        metrics_endpoint = stack.enter_context(metrics)

        async def follow_server() -> None:
            """The worker is in the fleet while its server is healthy, and anew after a restart."""
            nonlocal worker
            while True:
                log.info("waiting for %s", server.url)
                while not await server.is_healthy():
                    await asyncio.sleep(_HEALTH_INTERVAL_S)
                worker = _worker(settings, front.endpoint, await server.describe())
                worker.metrics_endpoint = metrics_endpoint
                if isinstance(service, AttachedPrefillService):
                    service.incarnation = worker.incarnation
                await until_first(_stay(membership, worker, tally), _until_unhealthy(server))
                log.warning("%s is not healthy, so this worker has left the fleet", server.url)

        await until_first(follow_server(), drain_on_signal([front], settings.drain_s))


async def _stay(membership: Membership, worker: Worker, tally: Tally) -> None:
    await membership.keep(lambda: Member(worker=worker, status=tally.status()))


async def _until_unhealthy(server: VllmServer) -> None:
    failures = 0
    while failures < _HEALTH_FAILURES:
        await asyncio.sleep(_HEALTH_INTERVAL_S)
        failures = 0 if await server.is_healthy() else failures + 1


def _worker(settings: WorkerSettings, endpoint: str, server: Description) -> Worker:
    return Worker(
        id=settings.connector.worker_id,
        incarnation=secrets.token_hex(8),
        role=ROLE_PREFILL if settings.role == "prefill" else ROLE_DECODE,
        endpoint=endpoint,
        models=server.models,
        # This is all that the server shows of itself; its own connector must check the rest.
        identity=ModelIdentity(
            weights=config_digest({"attached": server.root}),
            config=config_digest({"names": sorted(server.models)}),
        ),
        layout=Layout(page_format=f"attached/vllm-{server.version}"),
        transports=["attached"],
        pid=os.getpid(),
        hostname=socket.gethostname(),
    )
