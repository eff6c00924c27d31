"""`kvrelay role`: changes a running worker from prefill to decode, or back."""

import contextlib
import random
import time
from collections.abc import Iterator
from typing import Any

import click
import grpc

from kvrelay.cli.source import FleetSource, find_worker, source
from kvrelay.errors import SetupError
from kvrelay.fleet.role_change import Listed, decoders_to_keep
from kvrelay.fleet.roles import ROLES_BY_NAME
from kvrelay.net import rpc
from kvrelay.v1.worker_pb2 import KeepDecodingRequest, SetRoleRequest
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub

# A worker answers within 10 s, by when its requests have moved.
_TIMEOUT_S = 20.0
# A heartbeat shows the change in well under a second, if the registry is up.
_SHOW_TIMEOUT_S = 5.0
_CHECK_INTERVAL_S = 0.1


@click.command()
@click.argument("worker_id", metavar="WORKER", envvar="KVRELAY_WORKER_ID")
@click.argument("new_role", type=click.Choice(["prefill", "decode"]), envvar="KVRELAY_NEW_ROLE")
@source
def role(worker_id: str, new_role: str, **where: Any) -> None:
    """Change a running worker's role. It keeps its cache, and no request fails."""
    requests_left = change_role(FleetSource(**where), worker_id, new_role)
    click.echo(f"{worker_id} is a {new_role} worker.")
    if requests_left:
        click.echo(f"Requests that could not move, and that it will finish: {requests_left}.")


def change_role(fleet: FleetSource, worker_id: str, new_role: str) -> int:
    """Changes a worker's role, and waits until the fleet shows it.

    Returns how many of its requests could not move to another worker. Raises SetupError.
    """
    deadline = time.monotonic() + _TIMEOUT_S
    while True:
        try:
            requests_left = _try_change(fleet, worker_id, new_role)
            break
        except grpc.RpcError as error:
            # Another change is under way. Once the fleet shows that, this one may be refused.
            if error.code() is not grpc.StatusCode.ABORTED or time.monotonic() > deadline:
                raise _refused(worker_id, new_role, rpc.cause_of(error)) from None
            time.sleep(random.uniform(1, 3) * _CHECK_INTERVAL_S)
    deadline = time.monotonic() + _SHOW_TIMEOUT_S
    while find_worker(fleet.read()["workers"], worker_id)["role"] != new_role:
        if time.monotonic() > deadline:
            raise SetupError(
                f"{worker_id} took the role, but the fleet does not show it."
                " Another command has changed it again, or the registry is down."
            )
        time.sleep(_CHECK_INTERVAL_S)
    return requests_left


def _try_change(fleet: FleetSource, worker_id: str, new_role: str) -> int:
    workers = fleet.read()["workers"]
    worker = find_worker(workers, worker_id)
    if worker["role"] == new_role:
        return 0
    try:
        if why := worker["role_refusal"]:
            raise SetupError(why)
        decoders = decoders_to_keep(worker, workers) if new_role == "prefill" else []
    except SetupError as error:
        raise _refused(worker_id, new_role, str(error)) from None
    with contextlib.ExitStack() as stack:
        for decoder in decoders:
            stack.enter_context(_keep_decoding(fleet, decoder))
        channel = stack.enter_context(rpc.blocking_channel(worker["endpoint"], fleet.cluster))
        request = SetRoleRequest(incarnation=worker["incarnation"], role=ROLES_BY_NAME[new_role])
        return WorkerServiceStub(channel).SetRole(request, timeout=_TIMEOUT_S).requests_left


@contextlib.contextmanager
def _keep_decoding(fleet: FleetSource, decoder: Listed) -> Iterator[None]:
    """Holds a worker in the decode role until the block ends.

    Otherwise two commands at once could each take away one of the last two decode workers.
    """
    with rpc.blocking_channel(decoder["endpoint"], fleet.cluster) as channel:
        call = WorkerServiceStub(channel).KeepDecoding(KeepDecodingRequest(), timeout=_TIMEOUT_S)
        next(call)
        yield


def _refused(worker_id: str, new_role: str, why: str | None) -> SetupError:
    return SetupError(f"{worker_id} cannot become a {new_role} worker: {why}")
