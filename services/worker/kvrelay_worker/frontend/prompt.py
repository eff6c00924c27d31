"""What the dispatcher needs of a prompt. Each kind of worker implements these for its engine."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from kvrelay.v1.worker_pb2 import PrefillPeer
from kvrelay_worker.frontend.request.timeline import EngineTimes
from kvrelay_worker.local_prefill import PromptFacts

# One of vLLM's outputs, or on an attached worker the server's whole answer.
Output = TypeVar("Output", covariant=True)


class Prompt(Protocol):
    """What a plan is made from."""

    def facts(self) -> PromptFacts: ...

    async def is_valid(self) -> bool:
        """False if the engine is known to refuse the prompt."""


@dataclass(frozen=True)
class RemotePrefill(Generic[Output]):
    """A prompt that a prefill worker has computed and pinned."""

    # Starts the generation from that KV. Raises PullFailed. None: the answer has ended already.
    pull: Callable[[], Awaitable[None]] | None
    # Set if the prefill worker sampled the first token. The generation goes on from that.
    first_output: Output | None = None
    # How long that may wait for the second token.
    hold_s: float = 0


class KvSource(Protocol[Output]):
    """The two ways to obtain a prompt's KV. If the engine refuses it, they raise its error."""

    def prefill_on(self, peer: PrefillPeer) -> AbstractAsyncContextManager[RemotePrefill[Output]]:
        """Has a peer compute the prompt. Leaving the block ends its pin. Raises PrefillError."""

    async def compute(self) -> EngineTimes | None:
        """Starts the generation with no handoff, and returns any times at its first output."""


class Generation(Protocol[Output]):
    """The prompt's request in this worker's engine."""

    def outputs(self) -> AsyncGenerator[Output, None]:
        """The engine's outputs, from its first. There are none if it was never started."""


class Arrival(Protocol[Output]):
    """An answer that another decode worker began."""

    # False once `resume` has found the answer whole, or has pulled its KV from that worker.
    needs_kv: bool

    def resume(self) -> AsyncGenerator[Output, None]:
        """The outputs that the other worker made."""


@dataclass(frozen=True)
class PromptParts(Generic[Output]):
    """All that the dispatcher needs to serve one prompt."""

    prompt: Prompt
    kv: KvSource[Output]
    generation: Generation[Output]
    arrival: Arrival[Output] | None = None
