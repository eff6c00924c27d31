"""Both ends of a staged read, whose bytes move a slot at a time. See datadist.proto."""

import socket
from collections.abc import Callable

from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.datadist_pb2 import Parcel
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import reads
from kvrelay_worker.transports.base import RankSettings, StillWriting, TransportFailed
from kvrelay_worker.transports.datadist.slots import ROW_BYTES, Slots
from kvrelay_worker.transports.frames import FrameError, receive_bytes, receive_frame, send_frame
from kvrelay_worker.transports.vectored import set_timeouts

# Copies these rows of the source's staging buffer to those of the reader's. Raises PullError.
PullRows = Callable[[range, range], None]


def serve(slots: Slots, timeout_s: float, read: reads.Read) -> None:
    connection = read.connection
    set_timeouts(connection, send_s=timeout_s, receive_s=timeout_s)
    with slots.serving.take(timeout_s, TimeoutError()) as slot:

        def ship(size_bytes: int) -> None:
            send_frame(connection, Parcel(first_row=slot.first_row, size_bytes=size_bytes))
            receive_bytes(connection, 1)

        send_frame(connection, read.response)
        slots.pack(slot, read.blocks, read.heads, read.request.part_tokens, ship)
    send_frame(connection, Parcel())


class ParcelReader(reads.ReadLink):
    def __init__(
        self, peer: DataEndpoint, cache: Cache, settings: RankSettings, slots: Slots, pull: PullRows
    ) -> None:
        server = DataEndpoint(transport=peer.transport, address=peer.check_address)
        super().__init__(server, cache, settings)
        self._slots = slots
        self._pull_rows = pull

    def _take(self, connection: socket.socket, response: pb.ReadResponse, plan: Plan) -> None:
        no_slot = TransportFailed("no slot of the staging buffer became free")
        with self._slots.pulling.take(self._timeout_s, no_slot) as slot:

            def fetch(size_bytes: int) -> None:
                first, count = _expect(connection, size_bytes), -(-size_bytes // ROW_BYTES)
                ours = range(slot.first_row, slot.first_row + count)
                self._pull_rows(range(first, first + count), ours)
                reads.say_done(connection)

            place = plan.destination, plan.destination_heads, plan.part_tokens
            try:
                self._slots.unpack(slot, *place, fetch)
            except StillWriting as error:
                slot.is_lost = True
                raise TransportFailed(str(error)) from None
        # Without this, the source may have stopped waiting and filled its slot for another read.
        _expect(connection, 0)


def _expect(connection: socket.socket, size_bytes: int) -> int:
    """Returns the first row of the next parcel."""
    parcel = receive_frame(connection, Parcel)
    if parcel.size_bytes != size_bytes:
        raise FrameError(f"a parcel has {parcel.size_bytes} bytes, not {size_bytes}")
    return parcel.first_row
