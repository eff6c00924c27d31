"""The part of a worker's status that its front end keeps. The connector keeps the rest. No I/O."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from kvrelay.fleet import roles
from kvrelay.fleet.reasons import FailedLoan, Fallback, LocalPrefill, Migration
from kvrelay.scheduling.priorities import OVERFILL, Priorities
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.v1.fleet_pb2 import (
    ROLE_DECODE,
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    Role,
    WorkerStatus,
)
from kvrelay_worker.frontend.peers.peer_health import PeerHealth
from kvrelay_worker.frontend.prompt_log import PromptLog

Reason = Fallback | LocalPrefill | Migration | FailedLoan


class FrontEndStatus:
    """A worker's role, load and counters, and whether it is draining."""

    def __init__(self, role: Role.ValueType, max_requests: int) -> None:
        self.role = role
        # It still does an earlier role's work, for callers that have not heard of the change.
        self._roles_had = {role}
        self.pull_timer = PullTimer()
        self.prompts = PromptLog()
        # Of the prompts that it holds, if its engine heeds priorities.
        self.priorities = Priorities()
        # Those of the prompts that it is computing for decode workers.
        self._queued_tokens = 0
        self.max_requests = max_requests
        self.peers = PeerHealth()
        self.draining = False
        # Set once gateways have had time to hear that it is draining.
        self.closed = False
        # If set, the worker fails with this once it has drained.
        self.exit_error = ""
        self.running_requests = 0
        # The running requests that no gateway knows another worker for. They tell only in a drain.
        self.stranded: set[object] = set()
        self._pulls = 0
        self._pulled_blocks = 0
        self._reasons: Counter[Reason] = Counter()

    def set_role(self, role: Role.ValueType) -> None:
        self.role = role
        self._roles_had.add(role)

    def serves(self, role: Role.ValueType) -> bool:
        """Whether the worker does that role's work: it has the role, or once had it."""
        return role in self._roles_had

    @property
    def is_leaving(self) -> bool:
        """Whether its clients' requests should move to other decode workers."""
        return self.draining or not roles.decodes(self.role)

    def has_room(self, may_overfill: bool = False) -> bool:
        """Whether another request fits under --max-requests, or else under twice that."""
        limit = OVERFILL * self.max_requests if may_overfill else self.max_requests
        return not self.closed and self.running_requests < limit

    def outranks_enough(self, priority: int | None) -> bool:
        """Whether a request would fit under --max-requests but for less urgent ones."""
        return self.priorities.is_within(self.max_requests, self.running_requests, priority)

    def drain_and_exit(self, error: str) -> None:
        self.draining = True
        self.exit_error = error

    def count(self, reason: Reason) -> None:
        self._reasons[reason] += 1

    def count_pull(self, num_blocks: int) -> None:
        """Counts an attached worker's pull. Elsewhere the connector counts pulls."""
        self._pulls += 1
        self._pulled_blocks += num_blocks

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Counts a request as running for the length of the block."""
        self.running_requests += 1
        try:
            yield
        finally:
            self.running_requests -= 1

    @contextlib.contextmanager
    def prefilling(self, num_tokens: int) -> Iterator[None]:
        self._queued_tokens += num_tokens
        try:
            yield
        finally:
            self._queued_tokens -= num_tokens

    def message(self) -> WorkerStatus:
        counts = self._reasons.items()
        return WorkerStatus(
            role=self.role,
            has_decoded=self.serves(ROLE_DECODE),
            state=WORKER_STATE_DRAINING if self.draining else WORKER_STATE_READY,
            running_requests=self.running_requests,
            stranded_requests=len(self.stranded) if self.closed else 0,
            queued_tokens=self._queued_tokens,
            avoided_peers=self.peers.avoided(),
            prompts=self.prompts.message(),
            pull_token_s=self.pull_timer.pull_s(1),
            pulls=self._pulls,
            pulled_blocks=self._pulled_blocks,
            fallbacks={reason: n for reason, n in counts if isinstance(reason, Fallback)},
            local_prefills={reason: n for reason, n in counts if isinstance(reason, LocalPrefill)},
            migrations={reason: n for reason, n in counts if isinstance(reason, Migration)},
            failed_loans={reason: n for reason, n in counts if isinstance(reason, FailedLoan)},
        )
