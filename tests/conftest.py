import contextlib
import gc

import pytest

pytest.register_assert_rewrite("harness", "tests.support")

from harness.models import save_random_llama  # noqa: E402
from harness.redis_server import RedisServer  # noqa: E402
from tests.support.front import Front, until  # noqa: E402
from tests.support.images import Images  # noqa: E402
from tests.support.ranks import RankProcess  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--npu", action="store_true", help="run the transport contract on real NPUs")
    parser.addoption("--first-cases", action="store_true", help="run one case of each test")
    parser.addoption("--soak", action="store_true", help="move more streams, and longer ones")


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """Makes this file's garbage collections skip the objects that were there before it.

    Services run in this process, and a pass over all of those can outlast their timeouts.
    """
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise native libraries report frozen objects as leaks at exit.


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with contextlib.closing(RedisServer(tmp_path_factory.mktemp("redis"))) as server:
        yield server


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    with contextlib.closing(Images(tmp_path_factory.mktemp("images"))) as images:
        yield images.build()


@pytest.fixture(scope="session")
def random_llama(tmp_path_factory):
    return save_random_llama(tmp_path_factory.mktemp("llama"))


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


def pytest_collection_modifyitems(config, items):
    """The quick tests go first, so that a plain mistake shows in seconds."""
    if config.getoption("--first-cases"):
        firsts = {}
        for item in items:
            firsts.setdefault((item.path, item.originalname), item)
        items[:] = firsts.values()
    sharing = {item.path for item in items if "_starting_plain" in item.fixturenames}
    config.files_that_share_engines = sharing
    items.sort(key=lambda item: ("e2e" in item.path.parts, item.path not in sharing))
