"""`kvrelay drain`: takes one worker out of the fleet, without failing its requests."""

import time
from typing import Any

import click
import grpc

from kvrelay.cli.source import FleetSource, find_worker, source
from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.v1.worker_pb2 import DrainRequest
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub


@click.command()
@click.argument("worker_id", metavar="WORKER", envvar="KVRELAY_WORKER_ID")
@source
def drain(worker_id: str, **where: Any) -> None:
    """Have a worker move or finish its requests and exit, and wait for that."""
    fleet = FleetSource(**where)
    worker = find_worker(fleet.read()["workers"], worker_id)
    if not worker["endpoint"]:
        raise SetupError(f"{worker_id} is a connector on its own; stop its vLLM instead")
    with rpc.blocking_channel(worker["endpoint"], fleet.cluster) as channel:
        try:
            WorkerServiceStub(channel).Drain(DrainRequest(), timeout=fleet.cluster.peer_timeout_s)
        except grpc.RpcError as error:
            raise SetupError(f"cannot reach {worker_id}: {rpc.cause_of(error)}") from None
    click.echo(f"{worker_id} is draining. Running requests: {worker['running_requests']}.")
    _wait_until_gone(fleet, worker["incarnation"])
    click.echo(f"{worker_id} has left the fleet.")


def _wait_until_gone(fleet: FleetSource, incarnation: str) -> None:
    has_told = False
    while listed := [w for w in fleet.read()["workers"] if w["incarnation"] == incarnation]:
        if (count := listed[0]["stranded_requests"]) and not has_told:
            click.echo(
                f"No other worker can go on with {count} of them, so it lets them finish,"
                " however long that takes."
            )
            has_told = True
        time.sleep(0.5)
