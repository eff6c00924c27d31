"""Lets the scheduler wait until every rank serves a step's grants, which vLLM does not tell it."""

import itertools
from collections import Counter
from collections.abc import Callable

from kvrelay_worker.rank.orders import Order, ReceiptOrder


class Receipts:
    """Runs actions once every rank has sent a receipt: word that it has a step's orders."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._numbers = itertools.count()
        self._orders: list[Order] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._reports: Counter[int] = Counter()

    def after_next_step(self, action: Callable[[], None]) -> None:
        """Runs `action` once every rank has ended the step that carries the next orders."""
        number = next(self._numbers)
        self._actions[number] = action
        self._orders.append(ReceiptOrder(number))

    def are_awaited(self) -> bool:
        return bool(self._actions)

    def take_orders(self) -> list[Order]:
        orders = self._orders
        self._orders = []
        return orders

    def reported(self, numbers: list[int]) -> None:
        """Counts the ranks' receipts, and runs each action that now has them all."""
        for number in numbers:
            self._reports[number] += 1
            if self._reports[number] == self._num_ranks:
                del self._reports[number]
                self._actions.pop(number)()
