"""Where an operator's command learns of the fleet: from a gateway, or from the registry.

Asking a gateway needs no gRPC, protobuf or numpy. They take most of a command's time to import, so
only the functions that read the registry do that.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from kvrelay.cli import options
from kvrelay.cli.web import GatewayClient
from kvrelay.errors import SetupError
from kvrelay.fleet.health import model_health
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import Network, cluster_network, read_tokens, token_for

if TYPE_CHECKING:
    from kvrelay.v1.fleet_pb2 import Member
    from kvrelay.v1.registry_pb2 import ListHandoffsResponse


def source(command: options.F) -> options.F:
    """Adds the flags that FleetSource takes."""
    return options.stack(
        command,
        options.option(
            "--gateway", metavar="URL", help="Ask this gateway.", show_default="the one at --port"
        ),
        options.http_port,
        options.option(
            "--registry", type=options.ADDRESSES, help="Ask this registry, and no gateway."
        ),
        options.api_key,
        options.option(
            "--tls-ca", metavar="FILE", help="Ask the gateway over TLS, and trust this."
        ),
        options.cluster,
    )


class FleetSource:
    """Reads the fleet's state for a command."""

    def __init__(
        self,
        gateway: str | None,
        port: int,
        registry: list[Address] | None,
        api_key: str | None,
        tls_ca: str | None,
        cluster_token: str | None,
        **cluster: Any,
    ) -> None:
        # If this is set, no gateway is asked.
        self.registry = None if gateway else registry
        url = gateway or f"{LOOPBACK}:{port}"
        if "://" not in url:
            scheme = "https" if tls_ca else "http"
            url = f"{scheme}://{url}"
        self.gateway = GatewayClient(
            url, Network(read_tokens("--api-key", api_key), ca=tls_ca or "")
        )
        self._asked = self.registry[0] if self.registry else _address_of(url)
        self._cluster_token = cluster_token
        self._cluster_flags = cluster
        cluster_network(cluster_token, **cluster)  # Refuses bad flags at once.

    @functools.cached_property
    def cluster(self) -> Network:
        """The settings for calls to workers and the registry. Stretching `up`'s token is slow."""
        return cluster_network(token_for(self._asked, self._cluster_token), **self._cluster_flags)

    def read(self) -> dict[str, Any]:
        """The document that /fleet serves. Raises SetupError."""
        if self.registry:
            from kvrelay.fleet.document import fleet_document

            fleet = fleet_document(*read_registry(self.registry, self.cluster))
        else:
            fleet = self.gateway.fleet()
        # Only a gateway remembers lost workers, or can be refused while this command is not.
        return {"models": model_health(fleet), "lost_workers": [], "registry_refusal": None} | fleet


def _address_of(url: str) -> Address:
    try:
        parts = urlsplit(url)
        return Address(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))
    except ValueError as error:
        raise SetupError(f"--gateway {url} is no URL: {error}") from None


def find_worker(workers: Sequence[dict[str, Any]], worker_id: str) -> dict[str, Any]:
    """The worker with this id. Raises SetupError, which lists the ids, if there is none."""
    by_id = {worker["id"]: worker for worker in workers}
    if worker_id not in by_id:
        raise SetupError(f"there is no worker {worker_id}; there are: {', '.join(by_id) or 'none'}")
    return by_id[worker_id]


def read_registry(
    replicas: Sequence[Address], network: Network
) -> "tuple[Sequence[Member], ListHandoffsResponse]":
    """Lists the workers and handoffs from the first replica that answers. Raises SetupError."""
    import grpc

    from kvrelay.net import rpc
    from kvrelay.v1.registry_pb2 import ListHandoffsRequest, ListWorkersRequest
    from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

    for address in replicas:
        with rpc.blocking_channel(str(address), network) as channel:
            registry = RegistryServiceStub(channel)
            try:
                members = registry.ListWorkers(ListWorkersRequest(), timeout=5).members
                return members, registry.ListHandoffs(ListHandoffsRequest(), timeout=5)
            except grpc.RpcError as error:
                cause = rpc.cause_of(error)
    raise SetupError(f"cannot read the registry at {address}: {cause}")
