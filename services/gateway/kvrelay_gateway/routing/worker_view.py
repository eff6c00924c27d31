"""What a gateway knows of one worker."""

import math
from collections import deque
from collections.abc import Sequence
from enum import IntEnum

from kvrelay.fleet.pairing import kind_of, model_version
from kvrelay.fleet.prefix_memory import PrefixMemory
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.scheduling.pace import tokens_per_s
from kvrelay.serving_api.routes import response_id_prefix
from kvrelay.v1.fleet_pb2 import (
    ROLE_DECODE,
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    Member,
    Worker,
)
from kvrelay.v1.worker_pb2 import PrefillPeer
from kvrelay_gateway.routing.prefix import CHUNK_TOKENS, Prefix

# A request shows in a heartbeat that comes this long after it was sent.
_REPORT_DELAY_S = 0.1
_MAX_UNREPORTED = 256


class Health(IntEnum):
    """The worst that is known of a worker. One with a higher value is chosen later."""

    WELL = 0
    UNLISTED = 1
    BUSY = 2
    UNREACHABLE = 3


class WorkerView:
    """One incarnation of a worker, and what this gateway knows of its load and its cache.

    What every request reads is copied out of the messages, whose fields are slow to read.
    """

    def __init__(self, member: Member) -> None:
        self.describe(member.worker)
        self.version = model_version(member.worker)
        # Why it has not followed a client's change of an adapter. Empty: it has, or soon will.
        self.adapter_error = ""
        self.is_foreign = member.worker.protocol_version != PROTOCOL_VERSION
        self.response_id_prefix = response_id_prefix(member.worker.id)
        self.prefixes = PrefixMemory()
        # What this gateway has sent to it, which is known sooner than a heartbeat would tell.
        self.in_flight = 0
        self.tokens_in_flight = 0
        # The time and the tokens of each prompt to compute in place that no heartbeat has counted.
        self._unreported: deque[tuple[float, int]] = deque(maxlen=_MAX_UNREPORTED)
        # The number of the pick that last chose it, which breaks ties.
        self.picked_at = 0
        # Whether this gateway's relay stream to it works. None while there is none.
        self.answers: bool | None = None
        # How many relay streams it has answered on. A rise shows that it outlived the last.
        self.connections = 0
        # It answers pings, but has sent nothing for a peer timeout, as if one request blocks it.
        self.busy = False
        # When the registry dropped it, though it had not said that it was leaving.
        self.unlisted_at: float | None = None
        self.update(member)

    def describe(self, worker: Worker) -> None:
        """Takes what it has joined with. It joins again when its adapters change."""
        self.worker = worker
        self.id = worker.id
        self.lends = worker.lends
        self.failure_domain = worker.failure_domain
        # Its --max-model-len. An unknown limit may be any, so it counts as the longest.
        self.length_limit = worker.max_model_len or math.inf
        self.models = frozenset(worker.models)
        self.adapters = frozenset(worker.adapters)
        self.kind = kind_of(worker)

    def update(self, member: Member) -> None:
        """Takes the worker's latest status from the registry."""
        self.member = member
        self.role = member.status.role
        self.unlisted_at = None
        status = member.status
        block_size = self.worker.layout.block_size
        # A stock vLLM server has no endpoint, so a gateway cannot send it anything.
        self.takes_calls = bool(self.worker.endpoint) and not self.is_foreign
        self.ready = status.state == WORKER_STATE_READY and self.takes_calls
        self.has_decoded = self.takes_calls and (status.has_decoded or self.role == ROLE_DECODE)
        self.draining = status.state == WORKER_STATE_DRAINING
        # How fast it computes prompts now, and how fast it would with no streams.
        self.tokens_per_s = tokens_per_s(status)
        self.lone_tokens_per_s = status.pace.prefill_tokens_per_s
        self.ttft_goal_s = status.pace.ttft_goal_s
        self.avoided_peers = frozenset(status.avoided_peers)
        # What a decode worker is told of it.
        self.peer = PrefillPeer(
            id=self.id,
            incarnation=self.worker.incarnation,
            endpoint=self.worker.endpoint,
            failure_domain=self.failure_domain,
            quick_prompt_tokens=status.pace.quick_prompt_tokens,
        )
        # Both are 0 for an attached worker, which cannot tell.
        self.total_tokens = status.total_blocks * block_size
        self.free_tokens = status.free_blocks * block_size
        # The load that other gateways have put on it.
        self._from_others = max(0, status.running_requests - self.in_flight)
        self._tokens_from_others = (
            status.queued_tokens * self._from_others // max(1, status.running_requests)
        )

    @property
    def load(self) -> int:
        """Its requests: this gateway's as of now, and other gateways' as of its last heartbeat."""
        return self.in_flight + self._from_others

    @property
    def queued_tokens(self) -> int:
        """The prompt tokens that it has yet to compute, as far as this gateway can tell."""
        if self.role != ROLE_DECODE:
            return self.tokens_in_flight + self._tokens_from_others
        # Nothing tells a gateway when an unstreamed prompt is done, so it goes by heartbeats.
        return self.member.status.queued_tokens + sum(tokens for _, tokens in self._unreported)

    def note_in_place(self, num_tokens: int, now_s: float) -> None:
        if self.member.status.HasField("pace"):  # No other worker reports its queue.
            self._unreported.append((now_s, num_tokens))

    def forget_reported(self, now_s: float) -> None:
        """Call it at each heartbeat."""
        while self._unreported and now_s - self._unreported[0][0] >= _REPORT_DELAY_S:
            self._unreported.popleft()

    def remember(self, hashes: Sequence[int], has_answered: bool, max_chunks: int) -> None:
        """Notes that it has the prompt's KV now, and with `has_answered` that of the answer too."""
        # A tier is written as blocks are computed, so it holds the cache's blocks too.
        capacity = max(self.total_tokens, self.worker.tier_tokens) // CHUNK_TOKENS
        # Of a prompt's two copies one is evicted first, so a lender's other prompts last longer.
        capacity *= 2 if self.lends else 1
        ending = [_answer_after(hashes[-1])] if hashes and has_answered else []
        self.prefixes.remember([*hashes, *ending], min(max_chunks, capacity or max_chunks))

    def forget_prompts(self) -> None:
        """Call it when the worker is gone. A failed call's cycles may keep this view for long."""
        self.prefixes = PrefixMemory()

    def cached_tokens(self, prefix: Prefix) -> int:
        """A guess at how many of the prompt's tokens it has cached."""
        return self.prefixes.num_known(prefix.hashes) * CHUNK_TOKENS

    def reach(self, prefix: Prefix) -> tuple[int, bool]:
        """Its cached tokens, and whether it answered a prompt that ended there.

        If so, it also has that answer, which the gateway never saw and the prompt may go on with.
        """
        count = self.prefixes.num_known(prefix.hashes)
        has_answered = count > 0 and _answer_after(prefix.hashes[count - 1]) in self.prefixes
        return count * CHUNK_TOKENS, has_answered

    @property
    def health(self) -> Health:
        if self.answers is False:
            return Health.UNREACHABLE
        if self.busy:
            return Health.BUSY
        if self.unlisted_at is not None:
            return Health.UNLISTED
        return Health.WELL


def _answer_after(last_chunk: int) -> int:
    """The key under which a prefix memory holds a prompt's answer. No chunk's hash is negative."""
    return -1 - last_chunk
