"""Starts llm_datadist for one rank, opens the rank's ports, and makes its links to sources."""

import contextlib
import functools
import logging
import socket
from collections.abc import Callable

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address, is_wildcard, reserve_ports
from kvrelay.v1.fleet_pb2 import DatadistEndpoint, DataEndpoint
from kvrelay_worker.ascend.devices import describe_device
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.transports.base import RankSettings, Registration
from kvrelay_worker.transports.datadist import presence, staged_reads
from kvrelay_worker.transports.datadist.library import Library
from kvrelay_worker.transports.datadist.link import DatadistLink
from kvrelay_worker.transports.datadist.regions import Regions, Unfit, find_regions
from kvrelay_worker.transports.datadist.slots import Slots
from kvrelay_worker.transports.grants import Grants
from kvrelay_worker.transports.reads import ReadServer
from kvrelay_worker.transports.threaded_server import ThreadedServer

log = logging.getLogger(__name__)

# The port of presence.py is this far above a fixed data port, clear of other ranks' data ports.
_PRESENCE_PORT_OFFSET = 100


class DatadistTransport:
    """The Transport between Ascend NPUs. `transports/base.py` documents its methods."""

    def __init__(self, settings: RankSettings, reads: ReadServer) -> None:
        self._reads = reads
        self._settings = settings
        self._on_close = contextlib.ExitStack()

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        settings = self._settings
        host_ip = _ipv4(self._settings.advertise_host)
        if cache.device_type not in ("npu", "cpu"):
            raise SetupError(f"the datadist transport cannot move KV in {cache.device_type} memory")
        library = Library(cache, host_ip)
        self._library = library
        device, table = describe_device(settings.hints, settings.rank, library.ordinal, host_ip)
        self._cache = cache
        self._regions = _regions_of(cache)
        slots = Slots(cache, serves_blocks=grants is not None)
        self._slots = slots
        listen = None
        if grants is not None:
            bind_ip = host_ip if is_wildcard(settings.host) else _ipv4(settings.host)
            listen = Address(bind_ip, *reserve_ports(bind_ip, settings.port))
        library.start(device, table, self._regions.sets, slots, listen, settings.pull_timeout_s)
        self._on_close.callback(library.close)
        if grants is not None:
            answer = functools.partial(staged_reads.serve, slots, settings.pull_timeout_s)
            self._reads.offer("datadist", answer, cache, grants)
        endpoint = self._serve(listen, host_ip) if listen else None
        return Registration(endpoint, device)

    def fence(self) -> Callable[[], None]:
        return self._library.fence()

    def connect(self, peer: DataEndpoint) -> DatadistLink:
        return DatadistLink(
            self._library, self._regions, self._slots, self._cache, peer, self._settings
        )

    def close(self) -> None:
        self._on_close.close()

    def _serve(self, listen: Address, host_ip: str) -> DataEndpoint:
        library = self._library
        port = self._settings.port
        serve = functools.partial(
            presence.serve,
            cluster_id=library.cluster_id,
            npu=library.npu,
            unlink=library.unlink,
            network=self._settings.network,
        )
        presence_port = port + _PRESENCE_PORT_OFFSET if port else 0
        server = ThreadedServer(Address(listen.host, presence_port), serve)
        self._on_close.callback(server.close)
        return DataEndpoint(
            rank=self._settings.rank,
            transport="datadist",
            address=str(Address(host_ip, listen.port)),
            datadist=DatadistEndpoint(
                cluster_id=library.cluster_id,
                presence_port=server.port,
                rows=self._regions.digest,
                num_blocks=self._cache.num_blocks,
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
