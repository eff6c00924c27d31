"""Tells each gateway of the prompts that the others sent to this worker. No I/O.

Any gateway can then send a conversation's next turn to the workers that have its KV.
"""

from collections.abc import Callable

from kvrelay.v1.worker_pb2 import CachedPrompt, Event, Start

# Sends an event to one gateway.
Emit = Callable[[Event], None]


class PromptNews:
    """The gateways that use this worker, each of which hears of the others' prompts."""

    def __init__(self) -> None:
        self._gateways: set[Emit] = set()

    def tell(self, sender: Emit, start: Start, prefilled_by: str) -> None:
        """Tells the other gateways of a prompt. From now on, its sender hears of theirs."""
        if start.prefix_hashes or start.conversation:
            self._gateways.add(sender)
            for emit in self._gateways - {sender}:
                prompt = CachedPrompt(
                    prefix_hashes=start.prefix_hashes,
                    prefilled_by=prefilled_by,
                    conversation=start.conversation,
                )
                emit(Event(cached_prompt=prompt))

    def forget(self, gateway: Emit) -> None:
        self._gateways.discard(gateway)
