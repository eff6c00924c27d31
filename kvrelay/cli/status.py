import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
import grpc

from kvrelay import rpc
from kvrelay.addresses import LOOPBACK, Address
from kvrelay.cli import options
from kvrelay.cli.web import GatewayClient
from kvrelay.errors import SetupError
from kvrelay.fleet import fleet_document
from kvrelay.network import Network, cluster_network, read_tokens
from kvrelay.v1.fleet_pb2 import HandoffSummary, Member
from kvrelay.v1.registry_pb2 import ListHandoffsRequest, ListWorkersRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

Columns = Mapping[str, Callable[[Any], object]]


def _reasons(counts: Mapping[str, int]) -> str:
    return ",".join(f"{reason}={count}" for reason, count in counts.items()) or "-"


_WORKER_COLUMNS: Columns = {
    "WORKER": lambda w: w["id"],
    "ROLE": lambda w: w["role"],
    "STATE": lambda w: w["state"],
    "MODEL": lambda w: next(iter(w["models"]), "-"),
    "RUNNING": lambda w: w["running_requests"],
    "PINNED": lambda w: w["pinned_blocks"],
    "PULLED": lambda w: w["pulled_blocks"],
    "TRANSPORT": lambda w: w["last_pull"]["transport"] if w["last_pull"] else "-",
    "FALLBACKS": lambda w: _reasons(w["fallbacks"]),
    "LOCAL PREFILLS": lambda w: _reasons(w["local_prefills"]),
}
_HANDOFF_COLUMNS: Columns = {
    "HANDOFF": lambda h: h["id"],
    "STATE": lambda h: h["state"],
    "OWNER": lambda h: h["owner"],
    "CLAIMANT": lambda h: h["claimant"] or "-",
    "BLOCKS": lambda h: h["blocks"],
    "DEADLINE": lambda h: f"in {max(0, h['deadline_unix_ms'] / 1000 - time.time()):.0f} s",
}


@click.command()
@options.option(
    "--gateway", metavar="URL", help="Ask this gateway.", show_default="the one at --port"
)
@options.http_port
@options.option("--registry", type=options.ADDRESSES, help="Ask this registry, and no gateway.")
@options.option("--json", "as_json", is_flag=True, help="Print the document that /fleet serves.")
@options.api_key
@options.option("--tls-ca", metavar="FILE", help="Ask the gateway over TLS, and trust this.")
@options.cluster
def status(
    gateway: str | None,
    port: int,
    registry: list[Address] | None,
    as_json: bool,
    api_key: str | None,
    tls_ca: str | None,
    **cluster: Any,
) -> None:
    """Show the workers and the live handoffs."""
    if registry and not gateway:
        fleet = fleet_document(*read_registry(registry, cluster_network(**cluster)))
    else:
        url = gateway or f"{LOOPBACK}:{port}"
        url = url if "://" in url else f"{'https' if tls_ca else 'http'}://{url}"
        network = Network(read_tokens("--api-key", api_key), ca=tls_ca or "")
        fleet = GatewayClient(url, network).fleet()
    if as_json:
        click.echo(json.dumps(fleet, indent=2))
        return
    click.echo(_table(_WORKER_COLUMNS, fleet["workers"]) or "No workers.")
    for apart in fleet["unpaired"]:
        prefill, decode = (", ".join(apart[role]) for role in ("prefill", "decode"))
        click.echo(f"\n{prefill} cannot pair with {decode}: they differ in {apart['field']}.")
    if fleet["registry_reachable"]:
        click.echo("\n" + (_table(_HANDOFF_COLUMNS, fleet["handoffs"]) or "No live handoffs."))
    else:
        click.echo(
            "\nThe registry is down: the workers may be out of date, and handoffs are unknown."
        )


def read_registry(
    replicas: Sequence[Address], network: Network
) -> tuple[Sequence[Member], Sequence[HandoffSummary]]:
    for address in replicas:
        with rpc.blocking_channel(str(address), network) as channel:
            registry = RegistryServiceStub(channel)
            try:
                members = registry.ListWorkers(ListWorkersRequest(), timeout=5).members
                return members, registry.ListHandoffs(ListHandoffsRequest(), timeout=5).handoffs
            except grpc.RpcError as error:
                cause = error.details()
    raise SetupError(f"cannot read the registry at {address}: {cause}")


def _table(columns: Columns, items: Sequence[Any]) -> str:
    if not items:
        return ""
    rows = [list(columns), *([str(cell(item)) for cell in columns.values()] for item in items)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
