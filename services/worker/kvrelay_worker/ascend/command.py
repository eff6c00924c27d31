from pathlib import Path
from typing import Any

import click

from kvrelay.addresses import Address
from kvrelay.cli import options
from kvrelay.cli.source import read_registry
from kvrelay.errors import SetupError
from kvrelay.network import cluster_network
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL
from kvrelay_worker.ascend.rank_table import format_rank_table


@click.command()
@options.registry
@options.option(
    "--output", type=click.Path(path_type=Path), help="The file to write.", show_default="stdout"
)
@options.cluster
def ranktable(registry: list[Address], output: Path | None, **cluster: Any) -> None:
    """Write a rank table of the fleet's Ascend NPUs."""
    workers = [member.worker for member in read_registry(registry, cluster_network(**cluster))[0]]
    prefill, decode = (
        [device for worker in workers if worker.role == role for device in worker.npu_devices]
        for role in (ROLE_PREFILL, ROLE_DECODE)
    )
    if not prefill and not decode:
        raise SetupError(f"no worker in the registry at {registry[0]} uses the datadist transport")
    table = format_rank_table(prefill, decode)
    if output is None:
        click.echo(table, nl=False)
        return
    try:
        output.write_text(table)
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from None
