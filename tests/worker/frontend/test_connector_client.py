"""The front end's client, before a connector whose part the test plays."""

import asyncio
import contextlib

import pytest

from kvrelay.net.pipe import Pipe
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.tasks import Tasks
from kvrelay.v1 import control_pb2 as pb
from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay_worker.frontend.connector_client import ConnectorClient
from tests.support.front import until


class Connector:
    is_connected = False

    def __init__(self):
        self.cancelled = []
        self.pipe = Pipe(pb.AttachRequest, lambda _: setattr(self, "is_connected", True))

    async def serve(self):
        with contextlib.closing(self.pipe):
            await self.pipe.read(lambda request: self.cancelled.extend(request.cancel_handoff_ids))

    async def announce(self, handoff_id, is_loan=True):
        handoff = Handoff(id=handoff_id, num_tokens=32, is_loan=is_loan)
        self.pipe.write(pb.AttachResponse(announcements=[handoff]))


@pytest.fixture
async def pair(tmp_path_factory):
    path, connector, tasks = tmp_path_factory.mktemp("c") / "control", Connector(), Tasks()
    server = await asyncio.get_running_loop().create_unix_server(lambda: connector.pipe, path)
    client = ConnectorClient(path, PullTimer())
    tasks.spawn(client.run(pb.FrontReport, print))
    await until(lambda: connector.is_connected)
    tasks.spawn(connector.serve())
    yield client, connector
    await tasks.cancel()
    server.close()


async def test_loan_that_is_pinned_after_its_borrower_left_is_cancelled(pair):
    client, connector = pair
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.loan("given up", asyncio.sleep(0)), 0.01)
    assert await client.loan("wanted", connector.announce("wanted"))
    await connector.announce("a prompt's", is_loan=False)
    await connector.announce("given up")
    await until(lambda: connector.cancelled)
    assert connector.cancelled == ["given up"]
