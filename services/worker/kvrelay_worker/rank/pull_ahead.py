"""Pulls each chunk of a prompt while its owner computes the next. Runs on a pull thread.

Until the pin, only the owner's request holds the blocks, and a preemption would free them. The
owner stops answering once that has happened. So its answer that they are pinned vouches for all
that was read before, as its ranks' confirmations do for all that is read after.
"""

import threading
from dataclasses import dataclass

import grpc

from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay.v1.owner_pb2 import AwaitProgressRequest, AwaitProgressResponse
from kvrelay_worker.kv.plan import Plan, from_tables, with_source, without
from kvrelay_worker.rank.orders import PullOrder
from kvrelay_worker.rank.peers import Peer
from kvrelay_worker.transports.base import PeerSilent, PullError, RankSettings


class NeverPinned(Exception):
    """What was pulled ahead is void. The prefill itself may yet succeed."""


@dataclass(frozen=True)
class Rest:
    """What is left to pull once the blocks are pinned."""

    plans: list[Plan]
    next_token: int = 0


def pull_until_pinned(
    peer: Peer,
    order: PullOrder,
    wanted: list[Plan],
    settings: RankSettings,
    closing: threading.Event,
) -> Rest:
    """Pulls each chunk as the owner computes it, and returns what is left once all are pinned.

    Raises NeverPinned or PullError.
    """
    handoff = order.handoff
    done = [without(plan, plan) for plan in wanted]  # Empty plans.
    known_blocks = 0
    while not closing.is_set():
        progress = _await_progress(peer, handoff, known_blocks, settings)
        tables = from_tables(progress.block_tables)
        ready = [with_source(plan, handoff.owner.layout, tables) for plan in wanted]
        new = list(map(without, ready, done))
        if progress.is_pinned:
            if sum(plan.num_blocks for plan in ready) < sum(plan.num_blocks for plan in wanted):
                raise PullError("the owner has not pinned every block that is needed")
            return Rest(new, progress.next_token)
        try:
            for plan in new:
                peer.pull_blocks(handoff, plan, order.transports)
        except PeerSilent:
            raise
        except PullError:
            _await_progress(peer, handoff, 0, settings)  # It raises if a preemption was the cause.
            raise
        done = ready
        known_blocks = sum(map(len, tables))
    raise NeverPinned("this engine is stopping")


def _await_progress(
    peer: Peer, handoff: Handoff, known_blocks: int, settings: RankSettings
) -> AwaitProgressResponse:
    request = AwaitProgressRequest(
        handoff_id=handoff.id, secret=handoff.secret, known_blocks=known_blocks
    )
    try:
        # The owner holds the call back for less than the extra second.
        return peer.owner.AwaitProgress(request, timeout=settings.network.peer_timeout_s + 1)
    except grpc.RpcError as error:
        raise NeverPinned(error.details()) from None
