"""The read protocol that the transports share: the reader asks, the source checks its grants."""

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kvrelay.net.addresses import Address
from kvrelay.serving_api.limits import MAX_BLOCKS
from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Blocks, Cache, Spans
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan, from_tables, to_tables
from kvrelay_worker.kv.share import ALL_LAYERS, Share, Stretch
from kvrelay_worker.transports.base import PeerSilent, PullError, RankSettings, Registration
from kvrelay_worker.transports.connection import Connection, FrameError
from kvrelay_worker.transports.grants import Grants, Refused
from kvrelay_worker.transports.threaded_server import ThreadedServer, interrupt

# The source closes a connection that is idle for this long. The reader then opens another.
_IDLE_TIMEOUT_S = 300.0
_SPAN_BYTES = 16
DONE = b"\1"
# A peer's addresses must be below this, so that adding a size cannot overflow 64 bits.
_MAX_ADDRESS = 1 << 62


@dataclass(frozen=True)
class Read:
    """A read request that the source has allowed, with a partly filled, unsent response."""

    connection: Connection
    request: pb.ReadRequest
    response: pb.ReadResponse
    blocks: Blocks
    share: Share


@dataclass(frozen=True)
class Allowed:
    """A read as its reader sees it, once the source has allowed it."""

    connection: Connection
    request: pb.ReadRequest
    response: pb.ReadResponse


# A transport's function that serves one read at the source, and returns once the read is over.
Answer = Callable[[Read], None]


class ReadServer:
    """The server on a rank's data port. It answers reads and checksum requests from readers."""

    def __init__(self, settings: RankSettings) -> None:
        self._settings = settings
        self._answers: dict[str, Answer] = {"": _only_respond}
        self._server: ThreadedServer | None = None

    def offer(self, name: str, answer: Answer, cache: Cache, grants: Grants) -> DataEndpoint:
        """Serves a transport's reads with `answer`, and returns the endpoint to advertise."""
        self._answers[name] = answer
        return DataEndpoint(
            rank=self._settings.rank, transport=name, address=self.listen(cache, grants)
        )

    def listen(self, cache: Cache, grants: Grants) -> str:
        """Starts listening, unless it already is, and returns the address to advertise."""
        self._cache = cache
        self._grants = grants
        settings = self._settings
        self._server = self._server or ThreadedServer(
            Address(settings.host, settings.port), self._serve
        )
        return str(Address(settings.advertise_host, self._server.port))

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _serve(self, accepted: socket.socket) -> None:
        stall_s = self._settings.pull_timeout_s
        connection = Connection.accept(accepted, self._settings.network.tls, stall_s)
        try:
            while True:
                self._answer(connection, connection.receive_frame(pb.ReadRequest))
                # Only a peer that has shown a secret may keep its connection.
                connection.set_timeouts(send_s=stall_s, receive_s=_IDLE_TIMEOUT_S)
        except Refused:
            connection.send_frame(pb.ReadResponse(status=pb.READ_STATUS_REFUSED))

    def _answer(self, connection: Connection, request: pb.ReadRequest) -> None:
        if not self._settings.network.accepts(request.proof, request.secret):
            raise Refused
        if sum(len(table.block_ids) or 1 for table in request.blocks) > MAX_BLOCKS:
            raise Refused
        blocks = from_tables(request.blocks)
        share = _share_of(request.share)
        try:
            answer = self._check if request.HasField("check") else self._answers[request.transport]
            parts = self._cache.parts_per_block(share)
            size_bytes = self._cache.size_bytes(blocks, share)
        except (LookupError, ValueError):
            raise Refused from None
        if not size_bytes:
            raise Refused
        cut_off = functools.partial(interrupt, connection.socket)
        with self._grants.reading(request.handoff_id, request.secret, blocks, parts, cut_off):
            response = pb.ReadResponse(status=pb.READ_STATUS_OK, size_bytes=size_bytes)
            answer(Read(connection, request, response, blocks, share))

    def _check(self, read: Read) -> None:
        read.response.checksum = checksum(self._cache, read.blocks, read.share, read.request.check)
        read.connection.send_frame(read.response)


class ReadTransport:
    """Base of the transports that use a ReadServer. A subclass adds `_answer` and `connect`."""

    name: str

    def __init__(self, settings: RankSettings, reads: ReadServer | None = None) -> None:
        self._settings = settings
        self._reads = reads or ReadServer(settings)

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        self._cache = cache
        if grants is None:
            return Registration()
        return Registration(self._reads.offer(self.name, self._answer, cache, grants))

    def close(self) -> None:
        self._reads.close()

    def _answer(self, read: Read) -> None:
        raise NotImplementedError


class ReadLink:
    """Base of the links to a ReadServer. A subclass adds `_take`, which fetches the bytes."""

    def __init__(self, peer: DataEndpoint, cache: Cache, settings: RankSettings) -> None:
        self._settings = settings
        self._endpoint = peer
        self._peer = Address.parse(peer.address)
        self._cache = cache
        self._timeout_s = settings.pull_timeout_s
        # Idle connections, at most one for each thread that reads. Append and pop need no lock.
        self._kept: list[Connection] = []

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        if self._size_bytes(plan):
            with self._read(handoff_id, secret, plan) as read:
                self._take(read, plan)

    @contextlib.contextmanager
    def _read(
        self,
        handoff_id: str,
        secret: bytes,
        plan: Plan,
        check: pb.Check | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Iterator[Allowed]:
        """Asks for a read, and yields once it is allowed. Keeps the connection if nothing fails."""
        expected = self._size_bytes(plan)
        request = pb.ReadRequest(
            handoff_id=handoff_id,
            secret=secret,
            proof=self._settings.network.proof(secret),
            blocks=to_tables(plan.source),
            share=_message_of(plan.share),
            transport=self._endpoint.transport,
            wants_metadata=self._wants_metadata(plan),
            check=check,
        )
        try:
            connection, response = self._ask(request, meanwhile)
            with contextlib.ExitStack() as unless_done:
                unless_done.callback(connection.close)
                if response.status != pb.READ_STATUS_OK:
                    cause = "the handoff is not live, or the cluster tokens differ"
                    raise PullError(f"{self._peer} refused the read: {cause}")
                if response.size_bytes != expected:
                    raise PullError(f"{self._peer} has {response.size_bytes} bytes, not {expected}")
                yield Allowed(connection, request, response)
                unless_done.pop_all()
        except (BlockingIOError, TimeoutError):
            raise PeerSilent(f"{self._peer} sent nothing for {self._timeout_s:g} s") from None
        except OSError as error:
            raise PullError(f"{self._peer}: {error}") from None
        self._kept.append(connection)

    def close(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def _size_bytes(self, plan: Plan) -> int:
        self._cache.check(plan.destination, plan.share)
        return self._cache.size_bytes(plan.destination, plan.share)

    def _wants_metadata(self, plan: Plan) -> bool:
        return False

    def _take(self, read: Allowed, plan: Plan) -> None:
        raise NotImplementedError

    def _ask(
        self, request: pb.ReadRequest, meanwhile: Callable[[], None]
    ) -> tuple[Connection, pb.ReadResponse]:
        """Sends a request, runs `meanwhile`, and returns the connection and the response."""
        # Try an idle connection first. There may be none, or the source may have closed it.
        with contextlib.suppress(IndexError, ConnectionError):
            return _ask_on(self._kept.pop(), request, meanwhile)
        connection = Connection.dial(self._peer, self._settings.network.tls, self._timeout_s)
        return _ask_on(connection, request, meanwhile)


class Permission(ReadLink):
    """Precedes a read that its source will not see. It returns once the blocks may be read."""

    def __init__(self, peer: DataEndpoint, cache: Cache, settings: RankSettings) -> None:
        super().__init__(DataEndpoint(address=peer.check_address), cache, settings)

    def _take(self, read: Allowed, plan: Plan) -> None:
        """The response is all."""


def _only_respond(read: Read) -> None:
    read.connection.send_frame(read.response)


def _message_of(share: Share) -> pb.Share:
    return pb.Share(
        first_layer=share.layers.start,
        layers_left_out=ALL_LAYERS.stop - share.layers.stop,
        part_tokens=share.part_tokens,
        **vars(share.stretch) if share.stretch else {},
    )


def _share_of(share: pb.Share) -> Share:
    layers = range(share.first_layer, ALL_LAYERS.stop - share.layers_left_out)
    stretch = Stretch(share.start, share.stop, share.units, share.is_readers_first)
    return Share(layers, stretch if share.units else None, tuple(share.part_tokens))


def _ask_on(
    connection: Connection, request: pb.ReadRequest, meanwhile: Callable[[], None]
) -> tuple[Connection, pb.ReadResponse]:
    try:
        connection.send_frame(request)
        meanwhile()
        return connection, connection.receive_frame(pb.ReadResponse)
    except Exception:
        connection.close()
        raise


def send_addresses(read: Read, cache: Cache) -> None:
    """At the source: sends the response, and then the spans of memory that the read covers."""
    spans = cache.spans(read.blocks, read.share)
    read.response.num_spans = len(spans)
    read.connection.send_frame(read.response, then=spans.astype("<i8").tobytes())


def receive_addresses(connection: Connection, response: pb.ReadResponse) -> Spans:
    """At the reader: receives what `send_addresses` sent. Raises FrameError if it is invalid."""
    if not 0 < response.num_spans <= response.size_bytes:
        raise FrameError("the count of spans is impossible")
    data = connection.receive(response.num_spans * _SPAN_BYTES)
    spans = np.frombuffer(data, "<i8").reshape(-1, 2).astype(np.int64)
    sizes = spans[:, 1]
    if sizes.min() <= 0 or sizes.max() > response.size_bytes or sizes.sum() != response.size_bytes:
        raise FrameError("the spans do not add up to the read")
    if spans[:, 0].min() < 0 or spans[:, 0].max() >= _MAX_ADDRESS:
        raise FrameError("a span is at an impossible address")
    return spans


def say_done(connection: Connection) -> None:
    """Tells the source that the reader has its bytes."""
    connection.send(DONE)
