"""The registry's contract, over real gRPC, on the embedded store and on each kind of real Redis."""

import asyncio
import contextlib

import grpc
import pytest

from harness.processes import free_port
from harness.redis_server import RedisCluster, RedisSentinels, RedisServer
from kvrelay.errors import SetupError
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.serving_api.limits import MAX_BLOCKS
from kvrelay.v1 import fleet_pb2 as fleet
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_registry.redis_store import RedisStore
from kvrelay_registry.server import open_registry
from tests.support.certificates import Authority
from tests.support.grpc_checks import assert_healthy_and_reflective, refused

Code = grpc.StatusCode
SHORT_LEASE_S = 0.6


@contextlib.asynccontextmanager
async def replica(redis_url, lease_s=30):
    async with open_registry(Address(LOOPBACK, 0), redis_url, lease_s) as registry:
        running = asyncio.create_task(registry.run())
        async with rpc.channel(str(registry.address)) as channel:
            stub = RegistryServiceStub(channel)
            stub.address = str(registry.address)
            try:
                yield stub
            finally:
                running.cancel()
                await asyncio.wait([running])


@pytest.fixture(scope="module")
def sentinels(tmp_path_factory):
    with RedisSentinels(tmp_path_factory.mktemp("sentinels")) as servers:
        yield servers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as servers:
        yield servers


SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("sentinels", "cluster")]


@pytest.fixture(params=["embedded", "redis_server", *SLOW])
def store_url(request):
    if request.param == "embedded":
        return None
    store = request.getfixturevalue(request.param)
    for server in getattr(store, "nodes", [getattr(store, "master", store)]):
        server.client.flushall()
    return store.url


@pytest.fixture
async def registry(store_url):
    async with replica(store_url) as stub:
        yield stub


def join(registry, worker_id="p", incarnation="1"):
    worker = fleet.Worker(id=worker_id, incarnation=incarnation, protocol_version=PROTOCOL_VERSION)
    return registry.Join(pb.JoinRequest(worker=worker, status={"role": fleet.ROLE_PREFILL}))


def heartbeat(registry, worker_id="p", incarnation="1", age_ms=0, **status):
    status = fleet.WorkerStatus(**status)
    request = pb.HeartbeatRequest(
        worker_id=worker_id, incarnation=incarnation, status=status, age_ms=age_ms
    )
    return registry.Heartbeat(request)


def news(**fields):
    return pb.WatchWorkersResponse(protocol_version=PROTOCOL_VERSION, **fields)


def leave(registry, worker_id="p", incarnation="1"):
    return registry.Leave(pb.LeaveRequest(worker_id=worker_id, incarnation=incarnation))


def handoff(**fields):
    tables = [fleet.BlockTable(block_ids=[7, 3, 9])]
    usual = {"id": "h", "digest": b"digest", "secret": b"secret", "num_tokens": 40}
    return fleet.Handoff(owner=fleet.Worker(id="p"), block_tables=tables, **usual | fields)


def publish(registry, findable=False, **fields):
    request = pb.PublishHandoffRequest(
        handoff=handoff(**fields), deadline_unix_ms=5, findable_by_digest=findable
    )
    return registry.PublishHandoff(request)


def claim(registry, claimant="d", digest=b"digest", handoff_id="h"):
    request = pb.ClaimHandoffRequest(handoff_id=handoff_id, digest=digest, claimant_id=claimant)
    return registry.ClaimHandoff(request)


def renew(registry, secret=b"secret"):
    request = pb.RenewHandoffRequest(handoff_id="h", secret=secret, deadline_unix_ms=9)
    return registry.RenewHandoff(request)


def release(registry, secret=b"secret"):
    return registry.ReleaseHandoff(pb.ReleaseHandoffRequest(handoff_id="h", secret=secret))


async def workers(registry):
    members = (await registry.ListWorkers(pb.ListWorkersRequest())).members
    return [(member.worker.id, member.worker.incarnation) for member in members]


async def handoffs(registry):
    return list((await registry.ListHandoffs(pb.ListHandoffsRequest())).handoffs)


async def next_change(watch):
    async with asyncio.timeout(10):
        while not ((change := await watch.read()).members or change.removed_ids):
            pass
    return change


async def test_workers_join_and_leave(registry):
    assert (await join(registry, "b")).lease_ms == 30_000
    await join(registry, "a")
    assert await workers(registry) == [("a", "1"), ("b", "1")]
    await leave(registry, "a")
    await leave(registry, "a")
    assert await workers(registry) == [("b", "1")]
    await refused(heartbeat(registry, "a"), Code.NOT_FOUND)


async def test_restarted_worker_replaces_its_earlier_incarnation(registry):
    await join(registry, incarnation="1")
    await join(registry, incarnation="2")
    await refused(heartbeat(registry, incarnation="1", age_ms=60_000), Code.ALREADY_EXISTS)
    await leave(registry, incarnation="1")
    assert await workers(registry) == [("p", "2")]


async def test_records_last_only_while_they_are_renewed(store_url):
    async with replica(store_url, SHORT_LEASE_S) as registry:
        await asyncio.gather(join(registry), join(registry, "silent"))
        await asyncio.gather(publish(registry, findable=True), publish(registry, id="forgotten"))
        async with asyncio.timeout(10):
            while len(await workers(registry)) + len(await handoffs(registry)) > 2:
                await asyncio.gather(heartbeat(registry), renew(registry), asyncio.sleep(0.05))
        assert await workers(registry) == [("p", "1")]
        assert [summary.id for summary in await handoffs(registry)] == ["h"]
        await refused(heartbeat(registry, "silent"), Code.NOT_FOUND)
        assert (await claim(registry, handoff_id="")).handoff.id == "h"


async def test_watch_sends_a_snapshot_and_then_each_change(registry):
    watch = registry.WatchWorkers(pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION))
    assert await watch.read() == news(snapshot=True)
    await join(registry)
    assert [member.worker.id for member in (await next_change(watch)).members] == ["p"]
    await heartbeat(registry, pinned_blocks=4)
    assert (await next_change(watch)).members[0].status.pinned_blocks == 4
    late = await registry.WatchWorkers(
        pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION)
    ).read()
    assert (late.snapshot, late.members[0].status.pinned_blocks) == (True, 4)
    await leave(registry)
    assert await next_change(watch) == news(removed_ids=["p"])


async def test_watch_reports_a_lease_that_ran_out(store_url):
    async with replica(store_url, SHORT_LEASE_S) as registry:
        watch = registry.WatchWorkers(pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION))
        await watch.read()
        await join(registry)
        assert (await next_change(watch)).members
        assert (await next_change(watch)).removed_ids == ["p"]


async def test_handoff_is_published_claimed_renewed_and_released(registry):
    await refused(claim(registry), Code.NOT_FOUND)
    await publish(registry)
    summary = fleet.HandoffSummary(
        id="h", owner_id="p", num_tokens=40, num_blocks=3, first_block_ids=[7, 3, 9]
    )
    summary.state, summary.deadline_unix_ms = fleet.HANDOFF_STATE_READY, 5
    assert await handoffs(registry) == [summary]
    assert (await claim(registry)).handoff == handoff()
    await renew(registry)
    summary.state, summary.claimant_id = fleet.HANDOFF_STATE_CLAIMED, "d"
    summary.deadline_unix_ms = 9
    assert await handoffs(registry) == [summary]
    await release(registry)
    assert await handoffs(registry) == []
    await refused(claim(registry), Code.NOT_FOUND)
    await refused(renew(registry), Code.NOT_FOUND)


async def test_every_handoff_call_can_be_retried(registry):
    for call in publish, publish, claim, claim, publish, renew, renew:
        await call(registry)
    assert [summary.claimant_id for summary in await handoffs(registry)] == ["d"]
    await release(registry)
    await release(registry)


async def test_only_one_of_many_claimants_wins(registry):
    await publish(registry)
    results = await asyncio.gather(
        *(claim(registry, f"d{n}") for n in range(20)), return_exceptions=True
    )
    errors = [result.code() for result in results if isinstance(result, grpc.RpcError)]
    assert errors == [Code.FAILED_PRECONDITION] * 19


async def test_claim_without_an_id_takes_each_findable_handoff_of_that_digest_once(registry):
    await publish(registry, id="unlisted")
    await publish(registry, findable=True, id="other prompt", digest=b"another")
    for handoff_id in "a", "h", "b":
        await publish(registry, findable=True, id=handoff_id)
    await release(registry)
    claims = [await claim(registry, handoff_id="") for _ in range(2)]
    assert {response.handoff.id for response in claims} == {"a", "b"}
    await refused(claim(registry, handoff_id=""), Code.NOT_FOUND)


async def test_wrong_digest_secret_or_record_changes_nothing(registry):
    await publish(registry)
    before = await handoffs(registry)
    await refused(claim(registry, digest=b"another prompt"), Code.PERMISSION_DENIED)
    await refused(renew(registry, b"guess"), Code.PERMISSION_DENIED)
    await refused(release(registry, b"guess"), Code.PERMISSION_DENIED)
    await refused(publish(registry, secret=b"another"), Code.ALREADY_EXISTS)
    assert await handoffs(registry) == before


async def test_incomplete_request_is_refused_by_field(registry):
    for call, field in [
        (join(registry, worker_id=""), "id"),
        (join(registry, worker_id="x" * 1000), "id"),
        (join(registry, incarnation=""), "incarnation"),
        (
            registry.Join(
                pb.JoinRequest(
                    worker=fleet.Worker(id="a", incarnation="1", protocol_version=PROTOCOL_VERSION)
                )
            ),
            "role",
        ),
        (publish(registry, secret=b""), "secret"),
        (claim(registry, claimant=""), "claimant_id"),
    ]:
        assert (await refused(call, Code.INVALID_ARGUMENT)).startswith(field)
    assert (await workers(registry), await handoffs(registry)) == ([], [])


async def test_server_has_health_checking_and_reflection(registry):
    await asyncio.to_thread(assert_healthy_and_reflective, registry.address, "RegistryService")


async def test_replicas_on_one_redis_are_one_registry(redis_server):
    redis_server.client.flushall()
    async with replica(redis_server.url) as one, replica(redis_server.url) as other:
        watch = other.WatchWorkers(pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION))
        await watch.read()
        await asyncio.gather(join(one), publish(one))
        assert (await next_change(watch)).members[0].worker.id == "p"
        await claim(other)
        await refused(claim(one, "another"), Code.FAILED_PRECONDITION)
    keys = redis_server.client.keys()
    assert len(keys) == 4
    assert all(
        key.startswith(b"kvrelay:v1:{") and redis_server.client.pttl(key) > 0 for key in keys
    )


async def test_registry_is_unavailable_while_redis_is_down_and_then_recovers(tmp_path):
    with contextlib.closing(RedisServer(tmp_path)) as redis:
        async with replica(redis.url) as registry:
            await join(registry)
            watch = registry.WatchWorkers(pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION))
            await watch.read()
            redis.process.kill()
            await refused(heartbeat(registry), Code.UNAVAILABLE)
            with pytest.raises(grpc.RpcError, match="the store is down"):
                while True:
                    await next_change(watch)
            redis.start()
            async with asyncio.timeout(10):
                while await heartbeat(registry).code() is Code.UNAVAILABLE:
                    await asyncio.sleep(0.05)
            await refused(heartbeat(registry), Code.NOT_FOUND)
            await join(registry)
            assert await workers(registry) == [("p", "1")]


async def test_unreachable_redis_is_named_without_its_password():
    port = free_port()
    with pytest.raises(SetupError, match=f"cannot use Redis at 127.0.0.1:{port}") as raised:
        await RedisStore.connect(f"redis://user:hunter2@127.0.0.1:{port}/0")
    assert "hunter2" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sentinels", "cluster"])
async def test_registry_follows_a_failover_with_no_restart(tmp_path, kind):
    with (
        RedisSentinels(tmp_path) if kind == "sentinels" else RedisCluster(tmp_path, True) as servers
    ):
        async with replica(servers.url) as registry:
            await join(registry, "before")
            servers.kill_master()
            async with asyncio.timeout(60):
                while True:
                    try:
                        await join(registry, "after")
                        watch = registry.WatchWorkers(
                            pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION)
                        )
                        await watch.read()
                        await join(registry, "later")
                        while "later" not in [
                            m.worker.id for m in (await next_change(watch)).members
                        ]:
                            pass
                        break
                    except grpc.aio.AioRpcError as error:
                        assert error.code() is Code.UNAVAILABLE
                        await asyncio.sleep(0.2)
            await publish(registry)
            assert (await claim(registry)).handoff == handoff()


@pytest.mark.slow
async def test_plain_url_of_a_cluster_says_what_to_write(cluster):
    with pytest.raises(SetupError, match=r"write redis\+cluster://"):
        await RedisStore.connect(cluster.nodes[0].url)


async def test_redis_over_mutual_tls_and_with_a_password(tmp_path):
    ours, theirs, port = (
        Authority(tmp_path / "ours"),
        Authority(tmp_path / "theirs"),
        free_port(),
    )
    flags = ["--tls-port", port, "--tls-cert-file", ours.cert, "--tls-key-file", ours.key]
    flags += ["--tls-ca-cert-file", ours.ca, "--requirepass", "p@ss"]
    url = f"rediss://:p%40ss@127.0.0.1:{port}/0?ssl_certfile={ours.cert}&ssl_keyfile={ours.key}"
    with contextlib.closing(RedisServer(tmp_path, *flags)):
        async with replica(f"{url}&ssl_ca_certs={ours.ca}") as registry:
            await join(registry)
            assert await workers(registry) == [("p", "1")]
        with pytest.raises(SetupError, match="certificate verify failed"):
            await RedisStore.connect(f"{url}&ssl_ca_certs={theirs.ca}")


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://:hunter2@127.0.0.1:{}",
        "redis+sentinel://:hunter2@127.0.0.1:{}/main/x",
        "redis+cluster://:hunter2@127.0.0.1",
        "redis+cluster://:hunter2@127.0.0.1:{}/3",
        "redis+pigeon://:hunter2@127.0.0.1:{}",
        "redis://:hunter2@127.0.0.1:{}?no_such_option=1",
        "rediss+cluster://:hunter2@127.0.0.1:{}",
        "rediss+sentinel://:hunter2@127.0.0.1:{}/main?sentinel_password=hunter2",
    ],
)
async def test_bad_or_dead_url_gives_one_error_without_its_password(url):
    with pytest.raises(SetupError) as raised:
        await RedisStore.connect(url.format(free_port()))
    assert "hunter2" not in str(raised.value)


async def test_block_table_over_the_limit_is_refused_and_one_at_it_fits():
    async with replica(None) as registry:
        record = handoff()
        record.block_tables[0].block_ids[:] = range(MAX_BLOCKS)
        await registry.PublishHandoff(pb.PublishHandoffRequest(handoff=record))
        record.block_tables.add(block_ids=[1])
        call = registry.PublishHandoff(pb.PublishHandoffRequest(handoff=record))
        assert "block_tables" in await refused(call, Code.INVALID_ARGUMENT)
