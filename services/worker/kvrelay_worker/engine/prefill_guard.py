"""Fails a request that would make an engine prefill, if that could hang or crash it.

A front end sends such an engine no such request. But a stock server has no front end, and a pull
can come to nothing. A connector can end a request only as a load that failed.
"""

import logging

from vllm.v1.request import Request

from kvrelay_worker.rank.orders import FailOrder, Order
from kvrelay_worker.vllm_patches.scheduler import allow_loads

log = logging.getLogger(__name__)


class PrefillGuard:
    """Turns a forbidden prefill into a load that fails. Called on the scheduler's thread."""

    def __init__(self, max_tokens: float) -> None:
        """`max_tokens` is how many of a prompt's tokens the engine may compute."""
        self._max_tokens = max_tokens
        self._is_refused = False
        self._orders: list[Order] = []

    def tokens_to_load(self, request: Request, cached_tokens: int, pulled_tokens: int) -> int:
        """How many tokens vLLM is to load: `pulled_tokens`, or the whole prompt if it must fail."""
        missing = request.num_tokens - cached_tokens
        # vllm-ascend's own scheduler sees to a request that it has preempted.
        is_prefill = missing - pulled_tokens > self._max_tokens and not request.num_preemptions
        self._is_refused = is_prefill  # vLLM allocates for the request that it last asked about.
        if not is_prefill:
            return pulled_tokens
        allow_loads(request)
        return int(missing - 1)

    def fails(self, request: Request, tokens_to_load: int) -> bool:
        """Fails the request's load if `tokens_to_load` refused it, and returns whether it did.

        Call it once vLLM has allocated blocks.
        """
        if not (self._is_refused and tokens_to_load):
            return False
        log.warning("failing request %s, since this engine must not prefill", request.request_id)
        self._orders.append(FailOrder(request.request_id))
        return True

    def take_orders(self) -> list[Order]:
        orders = self._orders
        self._orders = []
        return orders
