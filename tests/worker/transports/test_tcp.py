"""What the tcp transport does beyond the contract that all transports share."""

import contextlib
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import eventually, free_port
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1 import tcp_pb2 as pb
from kvrelay_worker.kv.plan import Plan, to_tables
from kvrelay_worker.kv.share import Share, Stretch
from kvrelay_worker.rank.orders import Revocation
from kvrelay_worker.rank.rank import Rank
from kvrelay_worker.transports.base import ChecksumMismatch, PullError, RankSettings
from kvrelay_worker.transports.connection import Connection
from kvrelay_worker.transports.grants import Grant, Grants
from kvrelay_worker.transports.tcp import TcpTransport
from tests.support.caches import ORDERS, ArrayCache

SECRET = b"secret"
LARGE_PAGES = {"tokens": 128, "content": 1024}


class Pair:
    """A source that has granted all its blocks but block 0, and a link to it through a meddler."""

    def __init__(self, stack, num_blocks=8, stall_timeout_s=10, **shape):
        self._stack = stack
        self.source = ArrayCache(num_blocks, seed=1, **shape)
        self.destination = ArrayCache(num_blocks + 3, seed=2, **shape)
        self.grants = Grants()
        self.grants.grant(Grant("h", SECRET, (tuple(range(1, num_blocks)),)))
        self.port = free_port()
        self.meddler = stack.enter_context(contextlib.closing(Meddler(self.port)))
        endpoint = self.start_source()
        client = TcpTransport(RankSettings(pull_timeout_s=stall_timeout_s))
        assert client.register(self.destination.cache, None).endpoint is None
        self.link = stack.enter_context(contextlib.closing(client.connect(endpoint)))

    def start_source(self):
        self.server = TcpTransport(RankSettings(advertise_host=MEDDLER_HOST, port=self.port))
        self._stack.callback(self.server.close)
        return self.server.register(self.source.cache, self.grants).endpoint

    def pull(self, source, destination, handoff_id="h", secret=SECRET):
        self.link.pull_blocks(handoff_id, secret, Plan((tuple(source),), (tuple(destination),)))

    def assert_pulls(self, source, destination):
        expected = self.destination.kv.copy()
        expected[:, destination] = self.source.kv[:, source]
        self.pull(source, destination)
        np.testing.assert_array_equal(self.destination.kv, expected)


@pytest.fixture
def make_pair():
    with contextlib.ExitStack() as stack:
        yield lambda **options: Pair(stack, **options)


@pytest.mark.parametrize("order", ORDERS)
def test_pull_writes_the_planned_blocks_and_no_other(make_pair, order):
    make_pair(order=order).assert_pulls([1, 2, 3, 7], [10, 0, 1, 5])


def test_more_bytes_than_the_socket_buffers_hold(make_pair):
    make_pair(**LARGE_PAGES).assert_pulls([1, 2, 5, 7], [4, 3, 9, 0])


def test_large_pull_takes_four_connections_and_keeps_them(make_pair):
    pair = make_pair(num_blocks=16, **LARGE_PAGES)
    blocks = list(range(1, 16))
    with ThreadPoolExecutor() as pool, pair.meddler.partition():
        pulled = pool.submit(pair.assert_pulls, blocks, list(range(18, 3, -1)))
        eventually(lambda: pair.meddler.connections == 4)
    pulled.result()
    pair.assert_pulls(blocks, blocks)
    assert pair.meddler.connections == 4


def test_large_pull_fails_if_any_one_of_its_reads_does(make_pair):
    pair = make_pair(num_blocks=16, **LARGE_PAGES)
    for place in 0, 7, 14:
        blocks = list(range(1, 16))
        blocks[place] = 0
        with pytest.raises(PullError, match="refused"):
            pair.pull(blocks, range(15))
        assert not [t for t in threading.enumerate() if t.name.startswith("kvrelay-stream")]


def test_pulls_share_one_kept_connection(make_pair):
    pair = make_pair()
    for blocks in [1], [], [2, 3]:
        pair.assert_pulls(blocks, blocks)
    assert pair.meddler.connections == 1


@pytest.mark.parametrize(
    ("blocks", "options"),
    [
        ([1], {"secret": b"guess"}),
        ([1], {"secret": b""}),
        ([1], {"handoff_id": "another"}),
        ([0], {}),
        ([1, 4_000_000_000], {}),
        ([1, 1], {}),
    ],
    ids=["wrong secret", "no secret", "unknown id", "not granted", "outside the pool", "repeated"],
)
def test_only_a_live_handoffs_blocks_are_served_to_its_holder(make_pair, blocks, options):
    pair = make_pair()
    before = pair.destination.kv.copy()
    with pytest.raises(PullError, match="refused"):
        pair.pull(blocks, range(len(blocks)), **options)
    np.testing.assert_array_equal(pair.destination.kv, before)
    pair.assert_pulls([1], [1])


def test_revoked_handoff_is_refused(make_pair):
    pair = make_pair()
    pair.assert_pulls([1], [1])
    pair.grants.revoke("h")
    with pytest.raises(PullError, match="refused"):
        pair.pull([1], [1])


def test_blocks_are_freed_only_once_a_stalled_read_has_been_cut_off():
    source, blocks = ArrayCache(8, **LARGE_PAGES), (tuple(range(8)),)
    with contextlib.closing(Rank(["tcp"], RankSettings(), source.cache)) as rank:
        rank.start_step([Grant("h", SECRET, blocks)])
        with socket.create_connection(
            Address.parse(rank.transports.registrations["tcp"].endpoint.address)
        ) as reader:
            Connection(reader).send_frame(
                pb.ReadRequest(
                    handoff_id="h", secret=SECRET, blocks=to_tables(blocks), transport="tcp"
                ),
            )
            assert Connection(reader).receive_frame(pb.ReadResponse).status == pb.READ_STATUS_OK
            rank.start_step([Revocation("h", "request")])
            assert rank.take_unpinned() == set()
            assert eventually(rank.take_unpinned) == {"request"}
            assert rank.take_unpinned() == set()


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "closed|reset"), ("hold", "sent nothing"), ("damage", "changed")]
)
def test_broken_pull_fails_and_the_next_one_works(make_pair, fault, cause):
    pair = make_pair(stall_timeout_s=0.5, **LARGE_PAGES)
    with pair.meddler.fault(fault), pytest.raises(PullError, match=cause):
        pair.pull([1, 2], [1, 2])
    pair.assert_pulls([1, 2], [1, 2])


@pytest.mark.parametrize("shape", [{"tokens": 64}, LARGE_PAGES], ids=["gathered", "in place"])
def test_any_flipped_bit_is_found_with_default_settings(make_pair, shape):
    pair = make_pair(**shape)
    for _ in range(24):
        with pair.meddler.fault("damage"), pytest.raises(ChecksumMismatch):
            pair.pull([1, 2], [1, 2])
    pair.assert_pulls([1, 2], [1, 2])


def test_request_that_changes_on_its_way_gets_no_other_block_through(make_pair, monkeypatch):
    pair, receive = make_pair(), Connection.receive_frame

    def receive_changed(connection, kind):
        frame = receive(connection, kind)
        if kind is pb.ReadRequest:
            frame.blocks[0].block_ids[0] ^= 2
        return frame

    monkeypatch.setattr(Connection, "receive_frame", receive_changed)
    with pytest.raises(ChecksumMismatch):
        pair.pull([1], [1])


def test_link_survives_a_restart_of_its_peer(make_pair):
    pair = make_pair()
    pair.assert_pulls([1], [1])
    pair.server.close()
    pair.start_source()
    pair.assert_pulls([2], [2])
    pair.server.close()
    with pytest.raises(PullError):
        pair.pull([3], [3])


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"KVR1" + struct.pack(">I", 1 << 31),
        b"KVR1" + struct.pack(">I", 3) + b"\xff\xff\xff",
    ],
    ids=["another protocol", "too large", "not a message"],
)
def test_malformed_frame_closes_only_its_own_connection(make_pair, data):
    pair = make_pair()
    with socket.create_connection((LOOPBACK, pair.port), timeout=5) as stranger:
        stranger.sendall(data)
        with contextlib.suppress(ConnectionResetError):
            assert stranger.recv(1) == b""
    pair.assert_pulls([1], [1])


@pytest.mark.parametrize("share", [Share(stretch=Stretch(1, 3, 2)), Share(part_tokens=(2,))])
def test_heads_or_parts_outside_the_handoff_are_refused(make_pair, share):
    plan = Plan(((1,),), ((1,),), share=share)  # The part numbered 1 is in block 0.
    link = make_pair().link
    link._size_bytes = lambda plan: 1  # An honest reader would not ask.
    with pytest.raises(PullError, match="refused"):
        link.pull_blocks("h", SECRET, plan)


def test_32_peers_that_make_first_contact_at_once_all_get_their_blocks():
    source, grants, together = ArrayCache(2, seed=1), Grants(), threading.Barrier(32)
    grants.grant(Grant("h", SECRET, ((1,),)))

    def pull(seed):
        destination, client = ArrayCache(2, seed=seed), TcpTransport(RankSettings())
        client.register(destination.cache, None)
        with contextlib.closing(client.connect(endpoint)) as link:
            together.wait(10)
            link.pull_blocks("h", SECRET, Plan(((1,),), ((0,),)))
        return (destination.kv[:, 0] == source.kv[:, 1]).all()

    with contextlib.closing(TcpTransport(RankSettings())) as server, ThreadPoolExecutor(32) as pool:
        endpoint = server.register(source.cache, grants).endpoint
        assert all(pool.map(pull, range(2, 34)))
