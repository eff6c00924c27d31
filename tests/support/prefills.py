"""A peer's request to a real worker, made by hand."""

import contextlib
import queue

from kvrelay.net import rpc
from kvrelay.v1.worker_pb2 import PrefillsRequest
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub


@contextlib.contextmanager
def prefill_answer(worker, network=rpc.OPEN, **fields):
    """Yields the event that answers a PrefillRequest, which stays open until the block ends."""
    messages = queue.SimpleQueue()
    command = {"id": 1, "start": fields}
    messages.put(PrefillsRequest(incarnation=worker["incarnation"], commands=[command]))
    with rpc.blocking_channel(worker["endpoint"], network) as channel:
        call = WorkerServiceStub(channel).Prefills(iter(messages.get, None), timeout=60)
        try:
            yield next(event for message in call for event in message.events if not event.taken)
        finally:
            messages.put(None)
