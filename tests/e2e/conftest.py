"""One fleet and one plain server of a real model, shared by most engine tests.

The files that use them run first. Then they stop, and leave the machine to the others' own fleets.
"""

import contextlib
import uuid

import pytest

from harness.fleet import Fleet, PlainServer
from harness.models import SMOL
from harness.processes import EngineProcess
from harness.redis_server import RedisServer
from tests.support.collector import Collector


@pytest.fixture(scope="session", autouse=True)
def _forking():
    with EngineProcess.forking():
        EngineProcess.fork_server()
        yield


@pytest.fixture(scope="session")
def _shared(_forking):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module", autouse=True)
def _stop_shared_when_done(request, _shared):
    if request.path not in request.config.files_that_share_engines:
        _shared.close()


@pytest.fixture(scope="session")
def _starting_plain(tmp_path_factory, _shared):
    """A fleet asks for this, so that the plain server loads beside it and not after it."""
    server = PlainServer(SMOL, tmp_path_factory.mktemp("plain"))
    return _shared.enter_context(contextlib.closing(server))


@pytest.fixture(scope="session")
def plain(_starting_plain):
    return _starting_plain.wait_until_ready()


@pytest.fixture(scope="session")
def fleet(tmp_path_factory, _starting_plain, _shared):
    return _shared.enter_context(_shared_fleet(tmp_path_factory.mktemp("fleet")))


@contextlib.contextmanager
def _shared_fleet(folder):
    with (
        contextlib.closing(RedisServer(folder)) as redis,
        contextlib.closing(Collector()) as collector,
        contextlib.closing(
            Fleet(
                folder,
                redis.url,
                KVRELAY_OTLP_ENDPOINT=collector.url,
                KVRELAY_LOG_FORMAT="json",
                OTEL_BSP_SCHEDULE_DELAY="500",
            )
        ) as fleet,
    ):
        fleet.redis, fleet.collector = redis, collector
        fleet.meddler = fleet.add_meddled_prefill_worker(
            "prefill-1", SMOL, ["--pin-lease-seconds", 4]
        )
        # Tests hold its pulls up, and missed goals would make the model degraded for the next test.
        goals = ["--ttft-slo-ms", 60_000, "--itl-slo-ms", 60_000]
        fleet.relay = fleet.add_meddled_decode_worker("decode-1", SMOL, goals)
        fleet.wait_for("prefill-1", "decode-1")
        yield fleet


@pytest.fixture(scope="session")
def _starting_plain_llama(tmp_path_factory, random_llama):
    with contextlib.closing(PlainServer(random_llama, tmp_path_factory.mktemp("plain"))) as server:
        yield server


@pytest.fixture(scope="session")
def plain_llama(_starting_plain_llama):
    return _starting_plain_llama.wait_until_ready()


@pytest.fixture
def salt():
    """Makes every cache cold for one test, whatever ran before it."""
    return uuid.uuid4().hex


@pytest.fixture
def start(tmp_path, random_llama, request):
    """Starts workers, each given as (kvrelay's flags, vLLM's flags), and a plain server."""
    with contextlib.ExitStack() as stack:

        def start(model, workers=None, flags=(), meddled=False, always_hands_off=True):
            if model is random_llama and not flags:
                plain = request.getfixturevalue("_starting_plain_llama")
            else:
                plain = stack.enter_context(contextlib.closing(PlainServer(model, tmp_path, flags)))
            fleet = stack.enter_context(contextlib.closing(Fleet(tmp_path)))
            workers = workers or {"prefill": ([], []), "decode": ([], [])}
            for name, (own, vllm_flags) in workers.items():
                if meddled and name == "prefill":
                    fleet.meddler = fleet.add_meddled_prefill_worker(name, model)
                else:
                    fleet.add_worker(name, model, own, [*flags, *vllm_flags], always_hands_off)
            fleet.wait_for(*workers)
            return fleet, plain.wait_until_ready()

        yield start
