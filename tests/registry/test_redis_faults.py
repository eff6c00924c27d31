"""What Redis does to a registry in production: it fails over, reshards, evicts and refuses."""

import asyncio
import contextlib
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.processes import free_port
from harness.redis_server import MovingName, RedisCluster, RedisServer
from kvrelay.errors import SetupError
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.v1 import registry_pb2 as pb
from kvrelay_registry.doctor import check_redis
from kvrelay_registry.redis_store import RedisStore
from tests.registry.test_registry import (
    claim,
    handoff,
    handoffs,
    heartbeat,
    join,
    next_change,
    publish,
    replica,
    workers,
)
from tests.support.front import until
from tests.support.grpc_checks import refused
from tests.support.tools import ROOT

Code = grpc.StatusCode
WORKER_KEYS = "kvrelay:v1:{workers}:values", "kvrelay:v1:{workers}:deadlines"


@pytest.fixture
def redis(tmp_path):
    with contextlib.closing(RedisServer(tmp_path)) as server:
        yield server


async def until_health(registry, is_serving, timeout_s=5):
    async with rpc.channel(registry.address) as channel, asyncio.timeout(timeout_s):
        check = health_pb2_grpc.HealthStub(channel).Check
        while True:
            answer = await check(health_pb2.HealthCheckRequest())
            if (answer.status == answer.SERVING) == is_serving:
                return
            await asyncio.sleep(0.05)


async def retried(call, timeout_s=5):
    async with asyncio.timeout(timeout_s):
        while True:
            try:
                return await call()
            except grpc.aio.AioRpcError as error:
                assert error.code() is Code.UNAVAILABLE, error.details()
                await asyncio.sleep(0.05)


async def test_registry_leaves_a_demoted_primary_whose_connections_stay_open(redis, tmp_path):
    with contextlib.closing(RedisServer(tmp_path)) as promoted:
        async with MovingName(redis) as name, replica(name.url) as registry:
            await asyncio.gather(join(registry), publish(registry, findable=True))
            name.server = promoted
            redis.client.replicaof("127.0.0.1", free_port())
            await retried(lambda: join(registry, "after"))
            await retried(lambda: publish(registry, findable=True))
            await until_health(registry, True)
            assert await retried(lambda: workers(registry)) == [("after", "1")]
            channel = b"kvrelay:v1:{workers}:changes"
            await until(lambda: promoted.client.pubsub_channels() == [channel])


@pytest.mark.parametrize(
    ("fault", "cure", "cause"),
    [
        ("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE", "read only"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "maxmemory"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "replicas"),
        ("ACL SETUSER default -@write", "ACL SETUSER default +@all", "can't run this command"),
        ("SET kvrelay:v1:{{handoffs}}:values text", "FLUSHALL", "WRONGTYPE"),
    ],
)
async def test_idle_registry_says_when_redis_takes_no_writes(redis, caplog, fault, cure, cause):
    caplog.set_level("INFO", "kvrelay_registry")
    async with replica(redis.url) as registry:
        redis.client.execute_command(*fault.format(port=free_port()).split())
        await until_health(registry, False)
        assert cause in await refused(handoffs(registry), Code.UNAVAILABLE)
        await asyncio.sleep(0.5)
        redis.client.execute_command(*cure.split())
        await until_health(registry, True)
        await join(registry)
    down, up = caplog.messages
    assert cause in down
    assert up == "the store is up again"


def documented_user(redis, *more):
    (rules,) = re.findall("ACL SETUSER kvrelay (.+)", (ROOT / "docs/configuration.md").read_text())
    redis.client.execute_command("ACL", "SETUSER", "kvrelay", *rules.split(), *more)
    return redis.url.replace("//", "//kvrelay:PASSWORD@")


@pytest.mark.parametrize(
    "denied",
    ["-@write", "-hset", "-hdel", "-hget", "-hkeys", "-pexpire", "-publish", "-subscribe"],
)
def test_doctor_fails_a_user_who_lacks_a_command(redis, denied):
    redis.client.execute_command("ACL", "SETUSER", "u", "on", ">p", "~*", "&*", "+@all", denied)
    with pytest.raises(SetupError, match=r"~kvrelay:\* &kvrelay:\*"):
        check_redis(redis.url.replace("//", "//u:p@"))


def test_doctor_fails_a_user_without_channels_and_a_replica(redis):
    redis.client.execute_command("ACL", "SETUSER", "u", "on", ">p", "~*", "resetchannels", "+@all")
    with pytest.raises(SetupError, match=r"&kvrelay:\*"):
        check_redis(redis.url.replace("//", "//u:p@"))
    redis.client.replicaof("127.0.0.1", free_port())
    with pytest.raises(SetupError, match="read only"):
        check_redis(redis.url)


async def test_documented_user_is_enough_and_doctor_leaves_nothing(redis):
    url = documented_user(redis)
    await asyncio.to_thread(check_redis, url)
    assert redis.client.keys() == []
    async with replica(url.replace("/0", "/1")) as registry:
        await asyncio.gather(join(registry), publish(registry, findable=True))
        await claim(registry, handoff_id="")
        assert (len(await workers(registry)), len(await handoffs(registry))) == (1, 1)
    assert redis.client.acl_log() == []


@pytest.mark.parametrize("evicted", WORKER_KEYS)
async def test_dead_worker_goes_within_a_lease_of_an_eviction(redis, evicted):
    async with replica(redis.url, lease_s=1) as registry:
        await asyncio.gather(join(registry), join(registry, "dead"))
        redis.client.delete(evicted)
        for _ in range(12):
            await asyncio.gather(join(registry), asyncio.sleep(0.1))
        assert await workers(registry) == [("p", "1")]
        assert redis.client.zcard(WORKER_KEYS[1]) == 1
        assert all(redis.client.pttl(key) > 0 for key in WORKER_KEYS)


async def test_live_records_outlast_the_eviction_of_their_deadlines(redis):
    async with replica(redis.url) as registry:
        await asyncio.gather(join(registry), publish(registry))
        await claim(registry)
        redis.client.delete(WORKER_KEYS[1], "kvrelay:v1:{handoffs}:deadlines")
        await heartbeat(registry)
        assert [summary.claimant_id for summary in await handoffs(registry)] == ["d"]


@pytest.mark.parametrize("store", ["memory", "redis"])
@pytest.mark.parametrize(("count", "num_blocks"), [(400, 3), (40, 100_000)])
async def test_listing_many_or_large_handoffs_is_bounded(redis, store, count, num_blocks):
    async with replica(redis.url if store == "redis" else None) as registry:
        record = handoff()
        record.block_tables[0].block_ids[:] = range(num_blocks)
        for number in range(count):
            record.id = f"h{number}"
            await registry.PublishHandoff(pb.PublishHandoffRequest(handoff=record))
        before = redis.client.info()["total_net_output_bytes"]
        listing = await registry.ListHandoffs(pb.ListHandoffsRequest())
        assert redis.client.info()["total_net_output_bytes"] - before < 2 << 20
        assert 0 < len(listing.handoffs) <= min(256, count - 1)
        assert listing.total == count
        assert {summary.num_blocks for summary in listing.handoffs} == {num_blocks}


@pytest.mark.slow
async def test_registry_follows_its_slot_to_a_node_that_has_none(tmp_path):
    with RedisCluster(tmp_path) as cluster:
        empty = cluster.add_empty_node()
        for node in cluster.nodes:
            documented_user(node)
        async with replica(cluster.url.replace("//", "//kvrelay:PASSWORD@")) as registry:
            await join(registry)
            watch = registry.WatchWorkers(pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION))
            await watch.read()
            with cluster.moving(WORKER_KEYS, empty):
                await join(registry, "during")
                # Word of the first worker, from another node, may come after the snapshot.
                while "during" not in [m.worker.id for m in (await next_change(watch)).members]:
                    pass
                await asyncio.sleep(1.2)
                await until_health(registry, True, timeout_s=1)
            await join(registry, "later")
            assert [name for name, _ in await workers(registry)] == ["during", "later", "p"]
            assert empty.client.hlen(WORKER_KEYS[0]) == 3


@pytest.mark.slow
async def test_registry_finds_a_cluster_whose_nodes_all_have_new_addresses(tmp_path):
    with RedisCluster(tmp_path) as first, RedisCluster(tmp_path) as second:
        async with MovingName(first.nodes[0]) as name:
            url = name.url.replace("redis:", "redis+cluster:")
            async with replica(url) as registry:
                await join(registry)
                name.server = second.nodes[0]
                first.close()
                await retried(lambda: join(registry, "after"), timeout_s=15)
                await until_health(registry, True)


async def test_call_ends_wherever_it_is_cancelled(redis_server):
    """Otherwise a registry that is told to stop would, now and then, run on for ever."""
    store = await RedisStore.connect(redis_server.url)
    for turns in range(1, 30):
        task = asyncio.create_task(store.check())
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == was_running, turns
    await store.close()
