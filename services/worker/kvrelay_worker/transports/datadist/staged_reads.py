"""Both ends of a staged read, whose bytes move a slot at a time. See datadist.proto."""

from collections.abc import Callable

from kvrelay.v1.datadist_pb2 import Parcel
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import reads
from kvrelay_worker.transports.base import RankSettings, StillWriting, TransportFailed
from kvrelay_worker.transports.connection import Connection, FrameError
from kvrelay_worker.transports.datadist.slots import ROW_BYTES, Slots

# Copies these rows of the source's staging buffer to those of the reader's. Raises PullError.
PullRows = Callable[[range, range], None]


def serve(slots: Slots, timeout_s: float, read: reads.Read) -> None:
    """The source's end: packs each part into a slot, and waits for the reader to pull it."""
    connection = read.connection
    connection.set_timeouts(send_s=timeout_s, receive_s=timeout_s)
    with slots.serving.take(timeout_s, TimeoutError()) as slot:

        def ship(size_bytes: int) -> None:
            connection.send_frame(Parcel(first_row=slot.first_row, size_bytes=size_bytes))
            connection.receive(1)

        connection.send_frame(read.response)
        slots.pack(slot, read.blocks, read.share, ship)
    connection.send_frame(Parcel())


class StagedReader(reads.ReadLink):
    """The reader's end: pulls each part into a slot of its own, and unpacks it into the cache."""

    def __init__(
        self, peer: DataEndpoint, cache: Cache, settings: RankSettings, slots: Slots, pull: PullRows
    ) -> None:
        server = DataEndpoint(transport=peer.transport, address=peer.check_address)
        super().__init__(server, cache, settings)
        self._slots = slots
        self._pull_rows = pull

    def _take(self, read: reads.Allowed, plan: Plan) -> None:
        connection = read.connection
        no_slot = TransportFailed("no slot of the staging buffer became free")
        with self._slots.pulling.take(self._timeout_s, no_slot) as slot:

            def fetch(size_bytes: int) -> None:
                first = _expect(connection, size_bytes)
                count = -(-size_bytes // ROW_BYTES)
                ours = range(slot.first_row, slot.first_row + count)
                self._pull_rows(range(first, first + count), ours)
                reads.say_done(connection)

            try:
                self._slots.unpack(slot, plan.destination, plan.share, fetch)
            except StillWriting as error:
                slot.is_lost = True
                raise TransportFailed(str(error)) from None
        # Only the closing Parcel shows that the source did not time out, and reuse its slot.
        _expect(connection, 0)


def _expect(connection: Connection, size_bytes: int) -> int:
    """Receives the Parcel that announces the next part, and returns that part's first row."""
    parcel = connection.receive_frame(Parcel)
    if parcel.size_bytes != size_bytes:
        raise FrameError(f"a parcel has {parcel.size_bytes} bytes, not {size_bytes}")
    return parcel.first_row
