"""What a decode worker is told with a request."""

import time

import msgspec

from kvrelay.serving_api.openai_api import flattened
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_gateway.relay.exchange import WINDOW_BYTES
from kvrelay_gateway.routing.fleet import Placement
from kvrelay_gateway.routing.target import Request, size_of_headers


class UnsentStart(msgspec.Struct, frozen=True):
    """A Start that waits for its turn on a relay stream. Until then, nothing is copied.

    worker.proto describes the fields.
    """

    request: Request
    placement: Placement
    journal: bytes
    lost_workers: int
    stands_by: bool

    def size_bytes(self) -> int:
        """The size of the parts that may be large."""
        request = self.request
        head_bytes = len(request.path) + len(request.query) + size_of_headers(request.headers)
        return head_bytes + len(request.body) + len(self.journal)

    def write_to(self, start: pb.Start) -> None:
        """Fills in a part of the message that will be sent."""
        request = self.request
        start.method = request.method
        start.path = request.path
        start.query = request.query
        start.headers.extend(flattened(request.headers))
        start.body = request.body
        start.age_s = time.monotonic() - request.arrived_s
        start.window_bytes = WINDOW_BYTES
        start.journal = self.journal
        start.lost_workers = self.lost_workers
        start.stands_by = self.stands_by

        placement = self.placement
        origin = start.origin
        origin.request_id = request.id
        origin.traceparent = request.traceparent
        origin.decode_worker_id = placement.decode.id
        for view in placement.prefills:
            start.prefill_peers.append(view.peer)
        start.no_peer_reason = placement.no_prefill_reason or ""
        start.prefill_saturated = placement.is_prefill_slower
        for view, share in placement.lenders:
            start.lenders.add(peer=view.peer, share=share)
        start.prefix_hashes.extend(placement.prefix.hashes)
        start.conversation = placement.prefix.conversation
