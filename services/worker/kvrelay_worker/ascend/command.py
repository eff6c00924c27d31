"""The `kvrelay ranktable` command."""

from pathlib import Path
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.cli.source import read_registry
from kvrelay.errors import SetupError
from kvrelay.fleet import roles
from kvrelay.net.addresses import Address
from kvrelay.net.network import cluster_network, token_for
from kvrelay.v1.fleet_pb2 import NpuDevice
from kvrelay_worker.ascend.rank_table import format_rank_table


@click.command()
@options.registry
@options.option(
    "--output", type=click.Path(path_type=Path), help="The file to write.", show_default="stdout"
)
@options.cluster
def ranktable(registry: list[Address], output: Path | None, **cluster: Any) -> None:
    """Write a rank table of the fleet's Ascend NPUs."""
    cluster["cluster_token"] = token_for(registry[0], cluster["cluster_token"])
    members, _ = read_registry(registry, cluster_network(**cluster))
    prefill: list[NpuDevice] = []
    decode: list[NpuDevice] = []
    for member in members:
        devices = prefill if roles.prefills(member.status.role) else decode
        devices.extend(member.worker.npu_devices)
    if not prefill and not decode:
        raise SetupError(f"no worker in the registry at {registry[0]} uses the datadist transport")
    if unknown := {device.server_id for device in (*prefill, *decode) if not device.device_ip}:
        raise SetupError(f"a worker on {min(unknown)} does not know its NPU; its log says why")
    table = format_rank_table(prefill, decode)
    if output is None:
        click.echo(table, nl=False)
        return
    try:
        output.write_text(table)
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from None
