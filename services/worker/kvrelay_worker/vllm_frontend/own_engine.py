"""One of a worker's own engines, with all that its front end knows of it."""

import math
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.fleet.reasons import Fallback
from kvrelay.scheduling.goals import Goals
from kvrelay.scheduling.pace import goals_of
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.v1.control_pb2 import KvRequest
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.frontend.connector_client import ConnectorClient
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.frontend.migration.moves import FreeRoom
from kvrelay_worker.frontend.peers.prefill_client import Prefilled, PullFailed
from kvrelay_worker.transfer_params import TRANSFER, pull_request, to_params
from kvrelay_worker.vllm_frontend import media


@dataclass(frozen=True)
class OwnEngine:
    """An engine's client and connector, with the front end's estimates of its cache and pace."""

    # Under data parallelism, all of this machine's engines share one client.
    client: EngineClient
    index: int
    connector: ConnectorClient
    guess: CacheGuess
    pull_timer: PullTimer
    free_room: FreeRoom

    @property
    def worker(self) -> Worker:
        """The worker, as the connector last described it."""
        return self.connector.member.worker

    def hashes(self, prompt: Any, adapter: str) -> list[int]:
        """The prompt's block hashes, for `guess`. Empty for a prompt of embeddings."""
        if prompt["type"] not in ("token", "multimodal"):
            return []
        namespace = prompt.get("cache_salt"), adapter, media.identity(prompt)
        return self.guess.hashes(prompt["prompt_token_ids"], namespace)

    @property
    def heeds_priority(self) -> bool:
        """As in vLLM, a client's priority counts only if the operator has chosen that policy."""
        return bool(self.client.vllm_config.scheduler_config.policy == "priority")

    @property
    def goals(self) -> Goals:
        return goals_of(self.connector.member.status.pace)

    def goals_for(self, is_streamed: bool) -> Goals:
        """What an answer is judged by."""
        given = Goals(*self.connector.member.status.pace.given_goals)
        return self.goals if given.counts_gaps(is_streamed) else self.goals._replace(itl_s=math.inf)

    def most_blocks(self, num_tokens: int) -> int:
        """How many blocks a sequence of that length takes, if it shares and drops none."""
        sizes = self.worker.layout.group_block_sizes or [self.guess.block_size]
        return sum(-(-num_tokens // size) if size else 1 for size in sizes)

    def set_cached_tokens(self, output: RequestOutput, cached_tokens: int) -> None:
        """Corrects an output's usage after a handoff, whose tokens vLLM takes for cache hits."""
        output.num_cached_tokens = cached_tokens
        created = getattr(output, "num_cache_creation_tokens", None)
        if self.guess.max_blocks and created is not None:
            size = self.guess.block_size
            in_full_blocks = len(output.prompt_token_ids) // size * size
            output.num_cache_creation_tokens = max(0, in_full_blocks - cached_tokens)

    async def run(
        self,
        prompt: Any,
        params: SamplingParams,
        options: dict[str, Any],
        asked: KvRequest,
        loan: Prefilled | None = None,
    ) -> RequestOutput:
        """Runs a request that no client sees, after pulling any loan. Raises PullFailed."""
        outputs: list[RequestOutput] = []

        async def generate() -> None:
            async with aclosing(self.client.generate(prompt, params, **options)) as running:
                while output := await self.connector.expecting_steps(anext(running, None)):
                    outputs.append(output)

        if loan:
            asked.pull.CopyFrom(pull_request(loan.response.handoff))
        params.extra_args = {TRANSFER: to_params(asked)}
        if loan:
            outcome = await self.connector.pull(loan, generate())
            if outcome.failure:
                raise PullFailed(Fallback(outcome.failure))
        else:
            await generate()
        return outputs[-1]
