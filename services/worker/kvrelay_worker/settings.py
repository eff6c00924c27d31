"""A worker's settings: those of its front end, and those of the connector in its engine."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec

from kvrelay.errors import SetupError
from kvrelay.net.addresses import ANY, ANY_IPV4, LOOPBACK, is_wildcard, nth_port, parse_addresses
from kvrelay.net.network import (
    DEFAULT_PEER_TIMEOUT_S,
    TOKEN_VARIABLE,
    Network,
    cluster_network,
    token_for,
)
from kvrelay_worker.ascend.devices import DeviceHints
from kvrelay_worker.transports import AUTO
from kvrelay_worker.transports.base import DEFAULT_PULL_TIMEOUT_S, RankSettings

DEFAULT_PIN_LEASE_S = 30.0
DEFAULT_MAX_PINNED_FRACTION = 0.8
DEFAULT_MAX_REQUESTS = 1024
# Only `kvrelay worker` paces its engine, so the connector on its own has none of these.
GOAL_SETTINGS = "ttft_slo_ms", "itl_slo_ms", "overdue_seconds"

T = TypeVar("T")
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]


def _starting_at(values: tuple[T, ...], first: int) -> tuple[T, ...]:
    """The values, rotated to begin at index `first`."""
    return tuple(values[(first + n) % len(values)] for n in range(len(values)))


class ConnectorSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The connector's settings, which reach it as vLLM's `kv_connector_extra_config`."""

    # The addresses of the registry's replicas, separated by commas.
    registry: str
    worker_id: str
    host: str = LOOPBACK
    advertise_host: str = LOOPBACK
    # 0 picks a free port. Rank r serves its blocks at data_port + r.
    owner_port: Port = 0
    data_port: Port = 0
    transport: str = AUTO
    pin_lease_seconds: Seconds = DEFAULT_PIN_LEASE_S
    pull_timeout_seconds: Seconds = DEFAULT_PULL_TIMEOUT_S
    verify: Literal["auto", "full", "sample", "off"] = "auto"
    max_pinned_fraction: Annotated[float, msgspec.Meta(gt=0, le=1)] = DEFAULT_MAX_PINNED_FRACTION
    tier_gib: Annotated[float, msgspec.Meta(ge=0, le=1 << 30)] = 0
    peer_timeout_seconds: Annotated[float, msgspec.Meta(ge=3, le=3600)] = DEFAULT_PEER_TIMEOUT_S
    # The cluster token is not here but in the environment, because vLLM logs these.
    insecure: bool = False
    cluster_tls_ca: str = ""
    cluster_tls_cert: str = ""
    cluster_tls_key: str = ""
    cluster_tls_name: str = ""
    cluster_mtls: bool = False
    device_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    device_ips: tuple[str, ...] = ()
    rank_table: str = ""
    hccn_tool: str = ""
    # 0: the engine derives it.
    ttft_slo_ms: float = 0
    itl_slo_ms: float = 0
    overdue_seconds: float = 0
    # A private folder that `kvrelay worker` shares with its engine. Empty in any other vLLM.
    control_dir: str = ""
    hosts_registry: bool = False
    # A stock server with the kv_role kv_consumer owns no handoffs, so it opens no ports.
    owns_handoffs: bool = True
    # Its place among the data-parallel engines of this machine.
    engine_index: int = 0

    def network(self) -> Network:
        return cluster_network(
            token_for(parse_addresses(self.registry)[0], os.environ.get(TOKEN_VARIABLE)),
            self.cluster_tls_cert,
            self.cluster_tls_key,
            self.cluster_tls_ca,
            self.cluster_tls_name,
            self.cluster_mtls,
            self.peer_timeout_seconds,
        )

    def check(self) -> None:
        """Raises SetupError if the host is unsafe to listen on, or peers could not dial it."""
        self.network().check_host(self.host, self.insecure)
        if is_wildcard(self.advertise_host):
            raise SetupError(f"no peer can dial {self.advertise_host}; advertise another address")
        if self.host == ANY_IPV4 and ":" in self.advertise_host:
            raise SetupError(
                f"nothing would listen at {self.advertise_host}, since {ANY_IPV4} is only IPv4;"
                f" for IPv6 too, set --host {ANY}"
            )

    def for_engine(self, index: int, num_ranks: int) -> "ConnectorSettings":
        """The settings of one data-parallel engine: a worker of its own, on the next ports."""
        if index == 0:
            return self
        return msgspec.structs.replace(
            self,
            worker_id=f"{self.worker_id}-dp{index}",
            owner_port=nth_port(self.owner_port, index),
            data_port=nth_port(self.data_port, index * num_ranks),
            device_ids=_starting_at(self.device_ids, index * num_ranks),
            device_ips=_starting_at(self.device_ips, index * num_ranks),
            engine_index=index,
        )

    def for_rank(self, rank: int) -> RankSettings:
        return RankSettings(
            rank=rank,
            host=self.host,
            advertise_host=self.advertise_host,
            port=nth_port(self.data_port, rank),
            serves_blocks=self.owns_handoffs,
            pull_timeout_s=self.pull_timeout_seconds,
            verify=self.verify,
            is_named=self.transport != AUTO,
            network=self.network(),
            hints=DeviceHints(self.device_ids, self.device_ips, self.rank_table, self.hccn_tool),
        )

    @property
    def control_socket(self) -> Path:
        return Path(self.control_dir, f"control-{self.engine_index}")

    @property
    def error_file(self) -> Path:
        """Where the engine leaves a SetupError, since vLLM tells its parent only that it failed."""
        return Path(self.control_dir, "error")


@dataclass(frozen=True)
class WorkerSettings:
    """The flags of `kvrelay worker` that its front end uses, by the same names."""

    role: str
    grpc_port: int
    request_port: int
    metrics_port: int
    min_remote_tokens: int | None
    prefill_timeout_seconds: float
    drain_seconds: float
    max_requests: int
    max_step_seconds: float
    on_handoff_failure: str
    connector: ConnectorSettings
    unlogged_paths: str | None = None
    borrow: str = "auto"

    def for_own_front_end(self, index: int, num_ranks: int) -> "WorkerSettings":
        """For a data-parallel engine whose front end has a process to itself."""
        connector = msgspec.structs.replace(
            self.connector.for_engine(index, num_ranks),
            control_dir=str(Path(self.connector.control_dir, str(index))),
            engine_index=0,
        )
        return replace(
            self,
            grpc_port=nth_port(self.grpc_port, index),
            request_port=nth_port(self.request_port, index),
            metrics_port=nth_port(self.metrics_port, index),
            connector=connector,
        )
