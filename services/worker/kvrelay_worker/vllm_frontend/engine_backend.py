"""The Backend of a worker that runs its own vLLM engine."""

import asyncio
import contextlib
import functools
import re
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.errors import SetupError
from kvrelay.fleet.reasons import Migration
from kvrelay.fleet.roles import ROLES_BY_NAME
from kvrelay.net.network import Network
from kvrelay.serving_api.openai_api import RESPONSES, UNLOAD_ADAPTER
from kvrelay.tasks import until_first
from kvrelay.v1.control_pb2 import FrontReport
from kvrelay.v1.fleet_pb2 import AdapterChange, Member, Worker
from kvrelay.v1.worker_pb2 import PrefillRequest, PrefillResponse, Start
from kvrelay_worker.ascend.decode_only import why_no_prefill
from kvrelay_worker.frontend.backend import Early
from kvrelay_worker.frontend.connector_client import ConnectorClient
from kvrelay_worker.frontend.dispatcher import Dispatcher, HandoffFailed
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.frontend.migration.journal import Diverged
from kvrelay_worker.frontend.migration.moves import FreeRoom
from kvrelay_worker.frontend.peers.pin_budget import PinBudget
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient
from kvrelay_worker.frontend.prompt import PromptParts
from kvrelay_worker.frontend.request import asgi
from kvrelay_worker.frontend.request.admission import admit_prompt
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.local_prefill import Policy
from kvrelay_worker.settings import WorkerSettings
from kvrelay_worker.transfer_params import without_transfer_params
from kvrelay_worker.vllm_frontend import stored_responses
from kvrelay_worker.vllm_frontend.arrival import NoRoom, PromptArrival
from kvrelay_worker.vllm_frontend.generation import EngineGeneration, EngineStopping, Evicted
from kvrelay_worker.vllm_frontend.interceptor import GENERATE, Admitted, Interceptor
from kvrelay_worker.vllm_frontend.loans import Lending
from kvrelay_worker.vllm_frontend.moves import Stopped, Stopper
from kvrelay_worker.vllm_frontend.output_meter import OutputMeter
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.prefiller import Prefiller
from kvrelay_worker.vllm_frontend.prompt_kv import PromptKv
from kvrelay_worker.vllm_frontend.token_prompt import TokenPrompt
from kvrelay_worker.vllm_frontend.token_stream import TokenStream

# The suffix of the request id that vLLM gives each step of each beam of a prompt.
_BEAM_SUFFIX = re.compile(r"-[0-9a-f]+-beam-\d+$")


class EngineBackend:
    """Serves requests through vLLM's OpenAI layer and one engine. See `Backend`."""

    sees_tokens = True

    def __init__(
        self,
        settings: WorkerSettings,
        interceptor: Interceptor,
        index: int,
        app: Any,
        prefills: PrefillClient,
        served: Worker,
        keys: Network,
    ) -> None:
        """`index` counts this machine's engines, and `served` names the models."""
        self._interceptor = interceptor
        self._engine = interceptor.engine
        self._index = index
        self._app = app
        self._served = served
        self.keys = keys
        role = ROLES_BY_NAME[settings.role]
        config = self._engine.vllm_config
        self.status = FrontEndStatus(role, settings.max_requests)
        connector = settings.connector.for_engine(index, config.parallel_config.world_size)
        self._connector = ConnectorClient(connector.control_socket, self.status.pull_timer)
        cache = config.cache_config
        num_blocks = cache.num_gpu_blocks // config.parallel_config.data_parallel_size_local
        guess = CacheGuess(cache.block_size, num_blocks if cache.enable_prefix_caching else 0)
        room = FreeRoom(self._connector.fresh_status)
        self._own = OwnEngine(
            self._engine, index, self._connector, guess, self.status.pull_timer, room
        )
        self._prefills = prefills
        self._borrower = Borrower(prefills, self.status, settings.borrow, self.member)
        forbidden = why_no_prefill(config)
        policy = Policy.of(settings.min_remote_tokens, settings.on_handoff_failure, forbidden)
        served.needs_prefill_worker = policy.needs_prefill_worker
        served.MergeFrom(Worker(min_remote_tokens=policy.min_remote_tokens))
        served.heeds_priority = self._own.heeds_priority
        self._dispatcher = Dispatcher(self.status, policy, served.failure_domain)
        # vLLM keeps one block as a placeholder.
        budget = PinBudget(
            int((num_blocks - 1) * connector.max_pinned_fraction), lambda: self.member().status.pace
        )
        self._prefiller = Prefiller(self._own, interceptor, self._borrower, budget)
        self._lending = Lending(self._own, interceptor, budget)
        self._must_borrow = settings.borrow == "always"
        self._max_step_s = settings.max_step_seconds

    async def answer(self, request: RelayedRequest) -> None:
        """Gives the request to vLLM's OpenAI layer, which calls `generate` for each prompt."""
        GENERATE.set(functools.partial(self.generate, request, Counter()))
        _drop_transfer_params(request.start)
        if request.start.path == RESPONSES and self._served.may_store_responses:
            await stored_responses.create(self._app, request, self.member().worker.id)
        else:
            await asgi.play(self._app, request)
        if request.start.path == UNLOAD_ADAPTER:
            self._interceptor.adapters.note_unloads()

    def generate(
        self,
        request: RelayedRequest,
        calls: Counter[str],
        prompt: Any,
        sampling_params: SamplingParams,
        request_id: str,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Admits one prompt, and returns its outputs. The last arguments are vLLM's.

        vLLM's layer calls this before it sends a status, so a full engine gives a clean 503.
        `calls` counts this request's calls so far, by their id without any beam's suffix.
        """
        # Closed with the request too, since vLLM may drop a generator that it never started.
        on_end = request.on_end.enter_context(ExitStack())
        admit_prompt(self.status, request, on_end)
        num_tokens = len(prompt.get("prompt_token_ids") or ())
        admitted = on_end.enter_context(self._interceptor.admit(sampling_params.n, num_tokens))

        self._note_priority(options.get("priority") or 0, on_end)
        index = calls.total()
        name = _BEAM_SUFFIX.sub("", request_id)
        is_beam_step = name != request_id and name in calls
        calls[name] += 1
        options |= {"request_id": request_id, "data_parallel_rank": self._index}
        adapter_digest = ""
        if asked := options.get("lora_request"):
            adapter = self._interceptor.adapters.use(asked, on_end)
            options["lora_request"] = adapter.request
            adapter_digest = adapter.digest
        stream = TokenStream(self._engine, request.journal, prompt, sampling_params)
        token_prompt = TokenPrompt(
            self._own, stream, options, adapter_digest, is_beam_step, request.arrived_unix_s
        )
        stopper = Stopper(self._own, request, token_prompt)
        generation = EngineGeneration(self._own, token_prompt, stopper)
        goals = self._own.goals_for(stream.is_streamed)
        meter = OutputMeter(request, index, token_prompt, sampling_params, goals)
        if not (request.start.journal or request.start.stands_by or is_beam_step):
            on_end.enter_context(meter.logged_in(self.status.prompts, num_tokens))
        return self._outputs(request, token_prompt, generation, meter, admitted, on_end)

    def _note_priority(self, priority: int, on_end: ExitStack) -> None:
        if self._own.heeds_priority:
            on_end.enter_context(self.status.priorities.holding(priority))

    async def _outputs(
        self,
        request: RelayedRequest,
        prompt: TokenPrompt,
        generation: EngineGeneration,
        meter: OutputMeter,
        admitted: Admitted,
        on_end: ExitStack,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Runs the dispatcher, and answers its failures, of which vLLM would make a 500."""
        must_hand_off = request.always_hand_off or self._served.needs_prefill_worker
        kv = PromptKv(
            self._own, self._prefills, self._borrower, request, prompt, generation, must_hand_off
        )
        arrival = None
        if request.start.journal or request.start.stands_by:
            arrival = PromptArrival(self._own, self.status, request, prompt, kv)
        outputs = self._dispatcher.serve(PromptParts(prompt, kv, generation, arrival), request)
        try:
            with on_end:
                async with aclosing(generation), aclosing(outputs):
                    async for output in outputs:
                        admitted.num_tokens = 0
                        meter.add(output)
                        if output.finished:  # vLLM may never resume a generator after that.
                            generation.end()
                        yield output
            if prompt.stream.migration and not request.standby.is_waiting:
                self.status.count(prompt.stream.migration)
            return
        except HandoffFailed as failure:
            request.fail(failure.status, str(failure))
        except NoRoom:
            request.refuse_as_overloaded()
        except Diverged as why:
            if not request.standby.is_waiting:
                self.status.count(Migration.DIVERGED)
            request.diverged(why)
        except Stopped:
            pass  # The request ends here once all of its prompts have.
        except EngineStopping:
            request.give_up()
        except Evicted:
            request.give_up(is_evicted=True)
        if request.is_background:
            raise asyncio.CancelledError  # vLLM then stores the response as failed.
        await asyncio.Future()  # vLLM now sees a disconnect, and cancels the request.

    async def prefill(
        self, request: PrefillRequest, on_end: ExitStack, early: Early
    ) -> PrefillResponse:
        if request.HasField("loan"):
            return await self._lending.lend(request, on_end)
        with ExitStack() as computing:
            self._note_priority(request.priority, computing)
            return await self._prefiller.compute(request, on_end, early)

    def pulled(self, handoff_id: str) -> None:
        self._connector.pulled(handoff_id)

    async def stay_in_fleet(self, worker: Worker) -> None:
        async def until_dead() -> None:
            while not self.is_dead():
                if max(self._connector.stalled_s(), self.silent_s()) >= self._max_step_s:
                    raise SetupError(self._why_hung())
                own = self.member().worker
                if self._must_borrow and own.id and not own.lends:
                    raise SetupError("--borrow always needs prefix caching, and no recurrent state")
                await asyncio.sleep(1)

        def report() -> FrontReport:
            whole = FrontReport(worker=worker, status=self.status.message())
            whole.worker.MergeFrom(self._interceptor.adapters.describe())
            return whole

        worker.MergeFrom(self._served)
        with contextlib.suppress(OSError):  # It has died already.
            await until_first(self._connector.run(report, self.status.drain_and_exit), until_dead())
        raise SetupError("the engine has died")

    def _why_hung(self) -> str:
        if self.member().status.is_starved:
            return "the engine has hung: its requests wait for KV blocks that it cannot take back"
        return (
            f"the engine has hung: it ended no step in {self._max_step_s:g} s. If a step can"
            " rightly take that long, raise --max-step-seconds"
        )

    def member(self) -> Member:
        return self._connector.member

    def has_joined(self) -> bool:
        return self._connector.has_joined

    async def change_adapter(self, name: str, change: AdapterChange) -> None:
        await self._interceptor.adapters.follow(name, change)

    def is_dead(self) -> bool:
        return bool(self._engine.errored)

    def silent_s(self) -> float:
        return self._connector.silent_s()


def _drop_transfer_params(start: Start) -> None:
    body = start.body
    if (cleaned := without_transfer_params(body)) is not body:  # Setting it copies it.
        start.body = cleaned
