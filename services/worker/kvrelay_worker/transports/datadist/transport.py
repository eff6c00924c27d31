"""Starts llm_datadist for one rank, opens the rank's ports, and makes its links to sources."""

import contextlib
import functools
import logging
import socket

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address, is_wildcard, nth_port, reserve_ports
from kvrelay.v1.fleet_pb2 import DatadistEndpoint, DataEndpoint, NpuDevice
from kvrelay_worker.ascend.devices import describe_device, hixl_resources
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.transports.base import RankSettings, Registration
from kvrelay_worker.transports.datadist import staged_reads
from kvrelay_worker.transports.datadist.library import HIXL, Library
from kvrelay_worker.transports.datadist.link import DatadistLink
from kvrelay_worker.transports.datadist.partners import Partners
from kvrelay_worker.transports.datadist.regions import Regions, Unfit, find_regions
from kvrelay_worker.transports.datadist.slots import Slots
from kvrelay_worker.transports.grants import Grants
from kvrelay_worker.transports.reads import ReadServer
from kvrelay_worker.transports.threaded_server import ThreadedServer

log = logging.getLogger(__name__)

HIXL_TRANSPORT = f"datadist:{HIXL}"
# The port of presence.py is this far above a fixed data port, clear of other ranks' data ports.
_PRESENCE_PORT_OFFSET = 100


class DatadistTransport:
    """The Transport between Ascend NPUs. `transports/base.py` documents its methods."""

    def __init__(self, settings: RankSettings, reads: ReadServer) -> None:
        self._reads = reads
        self._settings = settings
        self._name = HIXL_TRANSPORT if settings.backend else "datadist"
        self._on_close = contextlib.ExitStack()

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        settings = self._settings
        host_ip = _ipv4(self._settings.advertise_host)
        if cache.device_type not in ("npu", "cpu"):
            raise SetupError(f"the datadist transport cannot move KV in {cache.device_type} memory")
        library = Library(cache, host_ip, uses_hixl=settings.backend == HIXL)
        self._library = library
        self._partners = Partners(library, settings.network)
        if library.shares_links:
            device, table = describe_device(settings.hints, settings.rank, library.ordinal, host_ip)
        else:
            device = NpuDevice(server_id=host_ip)
            table = hixl_resources(settings.hints)
        self._cache = cache
        self._regions = _regions_of(cache)
        slots = Slots(cache, serves_blocks=grants is not None)
        self._slots = slots
        listen = None
        if grants is not None or not library.shares_links:  # HIXL listens in any case.
            bind_ip = host_ip if is_wildcard(settings.host) else _ipv4(settings.host)
            listen = Address(bind_ip, *reserve_ports(bind_ip, settings.port))
        library.start(device, table, self._regions.sets, slots, listen, settings.pull_timeout_s)
        self._on_close.callback(library.close)
        self._on_close.callback(self._partners.close)
        if grants is None or listen is None:
            return Registration(device=device)
        answer = functools.partial(staged_reads.serve, slots, settings.pull_timeout_s)
        self._reads.offer(self._name, answer, cache, grants)
        return Registration(self._serve(listen, host_ip), device)

    def connect(self, peer: DataEndpoint) -> DatadistLink:
        partner = self._partners.get(peer.datadist.cluster_id)
        return DatadistLink(
            self._library, partner, self._regions, self._slots, self._cache, peer, self._settings
        )

    def close(self) -> None:
        self._on_close.close()

    def _serve(self, listen: Address, host_ip: str) -> DataEndpoint:
        library = self._library
        port = self._settings.port
        presence_port = nth_port(port, _PRESENCE_PORT_OFFSET)
        server = ThreadedServer(Address(listen.host, presence_port), self._partners.serve)
        self._on_close.callback(server.close)
        return DataEndpoint(
            rank=self._settings.rank,
            transport=self._name,
            address=str(Address(host_ip, listen.port)),
            datadist=DatadistEndpoint(
                cluster_id=library.cluster_id,
                presence_port=server.port,
                rows=self._regions.digest,
            ),
        )


def _regions_of(cache: Cache) -> Regions:
    try:
        return find_regions(cache)
    except Unfit as why:
        log.info("datadist will stage every read, as it cannot register the KV cache: %s", why)
        return Regions()


def _ipv4(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError:
        raise SetupError(f"llm_datadist needs an IPv4 address, and {host} has none") from None
