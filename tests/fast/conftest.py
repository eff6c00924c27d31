import pytest

from tests.support.ranks import RankProcess


@pytest.fixture(scope="session")
def rank_processes(request):
    """A source and a destination. Tests share them, since a process takes a while to start."""
    processes = [RankProcess(device, request.config.getoption("--npu")) for device in (0, 1)]
    yield processes
    for process in processes:
        process.kill()
