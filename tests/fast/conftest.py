import contextlib

import pytest

from tests.support.front import Front, until
from tests.support.ranks import RankProcess


@pytest.fixture(scope="session")
def rank_processes(request):
    """A source and a destination. Tests share them, since a process takes a while to start."""
    processes = [RankProcess(device, request.config.getoption("--npu")) for device in (0, 1)]
    yield processes
    for process in processes:
        process.kill()


@pytest.fixture
async def start_front():
    """Takes the gateway's settings."""
    async with contextlib.AsyncExitStack() as stack:
        front = Front()
        yield lambda **settings: front.start(stack, **settings)
        await until(lambda: front.in_flight() == 0)


@pytest.fixture
async def front(start_front):
    return await start_front()
