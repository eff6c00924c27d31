"""The new worker's part when a prompt migrates or moves to it from another decode worker."""

from collections.abc import AsyncGenerator

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.fleet.reasons import Migration
from kvrelay.v1.control_pb2 import KvRequest
from kvrelay.v1.worker_pb2 import PrefillResponse
from kvrelay_worker.frontend.peers.prefill_client import Prefilled, PullFailed
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.transfer_params import new_handoff_id
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.prompt_kv import PromptKv
from kvrelay_worker.vllm_frontend.token_prompt import TokenPrompt


class NoRoom(Exception):
    """This engine has no free blocks for a request that would move to it."""


class PromptArrival:
    """The dispatcher's Arrival: it catches up with what the old worker made of a prompt."""

    def __init__(
        self,
        own: OwnEngine,
        status: FrontEndStatus,
        request: RelayedRequest,
        prompt: TokenPrompt,
        kv: PromptKv,
    ) -> None:
        self.needs_kv = True
        self._own = own
        self._status = status
        self._request = request
        self._prompt = prompt
        self._kv = kv

    async def resume(self) -> AsyncGenerator[RequestOutput, None]:
        """Plays the journal. In a move, it then takes over the KV. Raises NoRoom or Diverged."""
        stream = self._prompt.stream
        for output in stream.resume():
            yield output
        if self._request.standby.is_waiting and not stream.is_finished():
            await self._stand_by()
            for output in stream.resume():
                yield output
        self.needs_kv = not (stream.is_finished() or await self._take_over())

    async def _stand_by(self) -> None:
        """Makes room for the KV, and returns once the old worker has stopped the request.

        Room comes first, since a stopped request holds pinned blocks there until it has some here.
        """
        if not await self._kv.borrow(self._copy_ahead, must=True):
            num_blocks = self._own.most_blocks(self._prompt.facts().num_tokens)
            if not await self._own.free_room.claim(self._prompt, num_blocks):
                raise NoRoom
        await self._request.stand_by()

    async def _copy_ahead(self, loan: Prefilled) -> None:
        """Pulls the KV so far into the prefix cache, by a request for one token more than that."""
        prompt, _ = self._prompt.stream.remaining()
        token_ids = prompt["prompt_token_ids"][: loan.response.handoff.num_tokens + 1]
        params = SamplingParams(max_tokens=1, detokenize=False, temperature=0)
        options = self._prompt.options | {"request_id": f"copy-{new_handoff_id()}"}
        copied = prompt | {"prompt_token_ids": token_ids}
        await self._own.run(copied, params, options, KvRequest(), loan)

    async def _take_over(self) -> bool:
        """Pulls the KV that the old worker pinned. Returns whether it got any."""
        stream = self._prompt.stream
        if not (handoff := stream.handoff()):
            return False
        try:
            await self._kv.pull(Prefilled(PrefillResponse(handoff=handoff)))
        except PullFailed:
            return False
        self._request.prefilled()
        self._status.count(Migration.MOVED)  # Now and not at its end, since it may move again.
        stream.migration = None
        return True
