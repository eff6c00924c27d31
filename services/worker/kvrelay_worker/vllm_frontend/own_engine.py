"""One of a worker's own engines, with all that its front end knows of it."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay_worker.frontend.connector_client import ConnectorClient
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.frontend.loans.loan_rates import LoanRates
from kvrelay_worker.frontend.migration.moves import FreeRoom
from kvrelay_worker.frontend.peers.prefill_client import Prefilled, PullFailed
from kvrelay_worker.transfer_params import TRANSFER, TransferParams, record_params
from kvrelay_worker.vllm_frontend import media


@dataclass(frozen=True)
class OwnEngine:
    # Under data parallelism, all of this machine's engines share one client.
    client: EngineClient
    index: int
    connector: ConnectorClient
    guess: CacheGuess
    rates: LoanRates
    free_room: FreeRoom

    def hashes(self, prompt: Any, adapter: str) -> list[int]:
        """The prompt as `guess` takes it."""
        if prompt["type"] not in ("token", "multimodal"):
            return []
        namespace = prompt.get("cache_salt"), adapter, media.identity(prompt)
        return self.guess.hashes(prompt["prompt_token_ids"], namespace)

    def most_blocks(self, num_tokens: int) -> int:
        """A sequence of that length takes fewer if it shares some, or a window drops some."""
        sizes = self.connector.member.worker.layout.group_block_sizes or [self.guess.block_size]
        return sum(-(-num_tokens // size) if size else 1 for size in sizes)

    def note_computed(self, first: RequestOutput) -> None:
        """Takes the first output of a prompt that the engine has prefilled."""
        if stats := first.metrics:
            num_tokens = len(first.prompt_token_ids or ()) - (first.num_cached_tokens or 0)
            self.rates.computed(num_tokens, stats.first_token_ts - stats.scheduled_ts)

    async def run(
        self,
        prompt: Any,
        params: SamplingParams,
        options: dict[str, Any],
        transfer: TransferParams,
        loan: Prefilled | None = None,
    ) -> RequestOutput:
        """Runs a request that no client sees, after pulling any loan. Raises PullFailed."""
        outputs: list[RequestOutput] = []

        async def generate() -> None:
            with self.connector.expecting_steps():
                async with aclosing(self.client.generate(prompt, params, **options)) as running:
                    outputs.extend([output async for output in running])

        borrowed = record_params(loan.response.handoff) if loan else {}
        params.extra_args = {TRANSFER: transfer | borrowed}
        if not loan:
            await generate()
        elif failure := (await self.connector.pull(loan, generate())).failure:
            raise PullFailed(failure)
        return outputs[-1]
