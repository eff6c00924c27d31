"""Wires an attached worker together, and runs it. It needs neither vLLM nor torch."""

from contextlib import aclosing

from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.net.addresses import parse_addresses
from kvrelay_worker.attached.server_backend import ServerBackend
from kvrelay_worker.attached.vllm_server import VllmServer
from kvrelay_worker.frontend.lifecycle import run_front_end
from kvrelay_worker.frontend.local_engines import LocalEngines
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient
from kvrelay_worker.settings import WorkerSettings
from kvrelay_worker.start_notice import StartNotice


async def serve(
    settings: WorkerSettings, url: str, folder: str | None, notice: StartNotice
) -> None:
    engines = LocalEngines(1)
    network = settings.connector.network()
    async with (
        notice.until(lambda: engines.have_joined),
        aclosing(VllmServer(url)) as server,
        aclosing(PrefillClient(settings.prefill_timeout_seconds, network)) as prefills,
        open_replicas(parse_addresses(settings.connector.registry), network) as replicas,
    ):
        backend = ServerBackend(settings, server, prefills, Membership(replicas), folder)
        await run_front_end(settings, [backend], engines)
