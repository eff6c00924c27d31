"""One prompt's request in a decode worker's own engine, from its start to its last output."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Iterator
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from kvrelay.v1.control_pb2 import KvRequest, PullRequest
from kvrelay_worker.transfer_params import TRANSFER, read_handoff, to_params
from kvrelay_worker.vllm_frontend.moves import Stopped, Stopper
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.token_prompt import TokenPrompt
from kvrelay_worker.vllm_frontend.token_stream import has_failed

# The stop reason of an eviction. A client may choose the same word as a stop string.
_EVICTED = "recomputed"


class EngineStopping(Exception):
    """The engine aborted the prompt, which it does only when it shuts down."""


class Evicted(Exception):
    """vllm-ascend's recompute scheduler preempted the prompt, and wants it prefilled anew."""


class EngineGeneration:
    """The dispatcher's Generation: a prompt's request in this worker's engine.

    After a failed pull, it is aborted and started again.
    """

    def __init__(self, own: OwnEngine, prompt: TokenPrompt, stopper: Stopper) -> None:
        self.first_output: RequestOutput | None = None
        # Set after a handoff. vLLM takes pulled tokens for cache hits, and clients pay by those.
        self.cached_tokens: int | None = None
        self._own = own
        self._prompt = prompt
        self._stream = prompt.stream
        self._stopper = stopper
        self._running: AsyncGenerator[RequestOutput, None] | None = None
        # What this engine has added to the first choice.
        self._generated: list[int] = []
        # The prefill worker keeps the prompt's KV, so this engine's copy is evicted first.
        self._is_spare = False

    def start(self, pull: PullRequest | None = None) -> Coroutine[Any, Any, None]:
        """Gives the engine the prompt as it is now. The coroutine ends at the first output.

        The prompt is read at once, since prefill's token may join the stream before the coroutine
        runs.
        """
        asked = KvRequest(
            pull=pull,
            arrived_unix_s=self._prompt.arrived_unix_s,
            is_interrupted=self._stream.has_tokens,
            is_unstreamed=not self._stream.is_streamed,
        )
        self._is_spare = asked.pull.HasField("spare_from")
        prompt, params = self._stream.remaining(asked.pull.takes_token)
        return self._submit(prompt, copy.copy(params), asked)

    def is_running(self) -> bool:
        return self.first_output is not None and not has_failed(self.first_output)

    async def outputs(self) -> AsyncGenerator[RequestOutput, None]:
        """The outputs for the client. Raises Stopped, Evicted, EngineStopping or Diverged."""
        latest = self.first_output
        if latest is None or self._stream.is_finished():
            return
        self._own.free_room.release(self._prompt)
        self._own.guess.remember(self._prompt.hashes)
        while latest is not None:
            has_stopped = self._stopper.has_stopped(latest, len(self._generated))
            for output in self._for_client(latest, has_stopped):
                yield output
            if self._stream.is_finished():
                return
            if has_stopped:
                self._stopper.end(has_stopped=True)
                raise Stopped
            latest = await self._next_output()

    def end(self) -> None:
        """Notes that the answer is over. Safe to call twice."""
        self._stopper.end(has_stopped=False)
        self._own.free_room.release(self._prompt)
        if self._generated:  # A conversation's next turn begins with these tokens too.
            prompt, _ = self._stream.remaining()
            token_ids = [*(prompt.get("prompt_token_ids") or ()), *self._generated[:-1]]
            hashes = self._own.hashes(
                prompt | {"prompt_token_ids": token_ids}, self._prompt.adapter
            )
            self._own.guess.remember(hashes)
            if self._is_spare:
                self._own.guess.mark_spare(hashes)
        self._generated = []

    async def abort(self) -> None:
        if self._running:
            await self._running.aclose()

    async def aclose(self) -> None:
        self.end()
        await self.abort()

    async def _submit(self, prompt: Any, params: SamplingParams, asked: KvRequest) -> None:
        if self._stream.can_continue:
            asked.move.CopyFrom(self._stopper.pin)
        # Forcing tokens needs a tokenizer. Without one, a replay that differs is only noticed.
        sent = self._stream.to_replay()
        if sent and self._own.client.renderer.tokenizer:
            for token_ids in sent:
                asked.replay.choices.add(token_ids=token_ids)
            grammar = params.structured_outputs
            asked.replay.has_grammar = grammar is not None and not grammar.all_constraints_none()
            if not asked.replay.has_grammar:  # Any will do: `engine/replay.py` swaps it out.
                params.structured_outputs = StructuredOutputsParams(regex="a")
        # Drop a client's transfer parameters: it must not choose the peer that this worker dials.
        extra = {name: v for name, v in (params.extra_args or {}).items() if name != TRANSFER}
        params.extra_args = extra | {TRANSFER: to_params(asked)}
        self._running = self._own.client.generate(prompt, params, **self._prompt.options)
        self.first_output = None
        self.first_output = await self._next_output()

    def _next_output(self) -> Awaitable[RequestOutput | None]:
        assert self._running
        return self._own.connector.expecting_steps(anext(self._running, None))

    def _for_client(self, output: RequestOutput, has_stopped: bool) -> Iterator[RequestOutput]:
        """Turns one of the engine's outputs into the client's. Raises if the engine gave up."""
        params = self._stream.params
        for choice in output.outputs:
            if choice.finish_reason == "abort":
                raise EngineStopping
            # An unstreamed output holds all the tokens so far, even if it ends in an eviction.
            if choice.stop_reason == _EVICTED and not (
                _EVICTED in (params.stop or ()) and choice.token_ids
            ):
                raise Evicted
            if choice.index == 0 and params.output_kind is not RequestOutputKind.CUMULATIVE:
                self._generated += choice.token_ids
        if self.cached_tokens is not None:
            self._own.set_cached_tokens(output, self.cached_tokens)
        # The record is no client's to see. A request that was just preempted has none.
        if handoff := read_handoff(output.kv_transfer_params):
            output.kv_transfer_params = None
        if has_stopped:
            return self._stream.add_stop(output, handoff)
        return self._stream.add_output(output)
