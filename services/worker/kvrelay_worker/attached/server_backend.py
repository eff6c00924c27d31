"""The Backend of an attached worker: a running vLLM server, with a KV connector of its own."""

import asyncio
import functools
import json
import logging
import secrets
import socket
from contextlib import AsyncExitStack, ExitStack
from urllib.parse import urlsplit

import aiohttp

from kvrelay.discovery.membership import Membership, Unwelcome
from kvrelay.errors import first_line
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.fleet.roles import ROLES_BY_NAME
from kvrelay.net.addresses import is_loopback
from kvrelay.serving_api import openai_api, routes
from kvrelay.tasks import until_first
from kvrelay.v1.fleet_pb2 import AdapterChange, Layout, Member, ModelIdentity, Worker
from kvrelay.v1.worker_pb2 import PrefillRequest, PrefillResponse
from kvrelay_worker.attached import bodies, weights
from kvrelay_worker.attached.json_prompt import JsonPrompt, Refused
from kvrelay_worker.attached.merge import merged
from kvrelay_worker.attached.vllm_server import Answer, VllmServer
from kvrelay_worker.frontend.backend import Early, EngineRefusal
from kvrelay_worker.frontend.dispatcher import Dispatcher, HandoffFailed
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient
from kvrelay_worker.frontend.prompt import PromptParts
from kvrelay_worker.frontend.request.admission import NotAdmitted, admit_prompt
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.kv.identity import config_digest
from kvrelay_worker.local_prefill import Policy
from kvrelay_worker.settings import WorkerSettings
from kvrelay_worker.transfer_params import TRANSFER

log = logging.getLogger(__name__)

_HEALTH_INTERVAL_S = 1.0
_HEALTH_FAILURES = 3


class ServerBackend:
    """Serves requests through a vLLM server's HTTP API. `Backend` documents its methods."""

    sees_tokens = False

    def __init__(
        self,
        settings: WorkerSettings,
        server: VllmServer,
        prefills: PrefillClient,
        membership: Membership,
        folder: str | None = None,
    ) -> None:
        """`folder` has the server's weights, if they are not where the server says."""
        self._folder = folder
        self._settings = settings.connector
        self._server = server
        self._membership = membership
        self._worker = Worker()
        role = ROLES_BY_NAME[settings.role]
        self.status = FrontEndStatus(role, settings.max_requests)
        self._prefills = prefills
        policy = Policy.of(settings.min_remote_tokens, settings.on_handoff_failure)
        self._needs_prefill_worker = policy.needs_prefill_worker
        self._dispatcher = Dispatcher(self.status, policy)
        self.silent_s = server.silent_s
        self.keys = server.keys

    async def answer(self, request: RelayedRequest) -> None:
        async def respond() -> None:
            # Closing the stack hangs up on the server, which stops generating.
            async with AsyncExitStack() as stack:
                try:
                    answer = await self._ask(request, stack)
                except Refused as refused:
                    answer = refused.answer
                except NotAdmitted:
                    return
                request.respond(answer.status, answer.headers)
                async for part in answer.all_parts():
                    await request.write(part)
                await request.write(b"", is_last=True)

        await until_first(respond(), request.over.wait())

    async def _ask(self, request: RelayedRequest, stack: AsyncExitStack) -> Answer:
        """Gets a request's answer: through the dispatcher for prompts, else from the server."""
        start = request.start
        route = routes.relayed(start.path)
        has_prompt = route and route.generates and start.method == "POST"
        fields = bodies.parse(start.body) if has_prompt else None
        if not fields:
            target = start.path + (f"?{start.query.decode('latin-1')}" if start.query else "")
            body = start.body if fields is None else bodies.encode(fields)
            call = self._server.ask(start.method, target, request.headers, body)
            return await stack.enter_async_context(call)
        new_prompt = functools.partial(
            JsonPrompt, self._server, self._prefills, self.status, request, stack
        )
        parts = bodies.split(start.path, fields)
        if len(parts) == 1:
            return await self._serve(new_prompt(parts[0]), request)
        for _ in parts:
            admit_prompt(self.status, request, request.on_end)
        whole = new_prompt(fields)
        prompts = [new_prompt(part, is_part_of_batch=True) for part in parts]
        reasons = [self._dispatcher.planner.local_reason(prompt, request) for prompt in prompts]
        if all(reasons):  # Then the server may as well have the batch whole.
            request.prefilled()
            await whole.compute()
            for reason in filter(None, reasons):
                self.status.count(reason)
            return whole.answer
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._serve(prompt, request)) for prompt in prompts]
        return merged([task.result() for task in tasks], f"cmpl-{whole.request_id}", stack)

    async def _serve(self, prompt: JsonPrompt, request: RelayedRequest) -> Answer:
        """Runs one prompt through the dispatcher, and returns the server's answer or refusal."""
        parts: PromptParts[Answer] = PromptParts(prompt, kv=prompt, generation=prompt)
        try:
            (answer,) = [answer async for answer in self._dispatcher.serve(parts, request)]
        except Refused as refused:
            return refused.answer
        except HandoffFailed as failure:
            request.fail(failure.status, str(failure))
            await asyncio.Future()  # `answer` now cancels the request's other prompts too.
        return answer

    async def prefill(
        self, request: PrefillRequest, on_end: ExitStack, early: Early
    ) -> PrefillResponse:
        """Has the server compute a prompt, and returns its connector's transfer parameters.

        That connector holds the pin, so `on_end` has nothing to end.
        """
        http = request.http
        fields = bodies.parse(request.http.body)
        if fields is None or http.path not in bodies.HANDOFF_ROUTES:
            raise EngineRefusal(400, "an attached worker takes only a completion or a chat")
        headers = openai_api.paired(http.headers)
        body = bodies.encode(bodies.for_prefill(fields))
        try:
            async with self._server.ask("POST", http.path, headers, body) as answer:
                if answer.status != 200:
                    raise EngineRefusal(answer.status, f"its server answered {answer.status}")
                params = json.loads(b"".join(answer.parts)).get(TRANSFER)
        except aiohttp.ClientError as error:
            raise EngineRefusal(502, f"its server: {first_line(error)}") from None
        if not isinstance(params, dict) or not params.get("do_remote_prefill"):
            raise EngineRefusal(500, "its server offered no blocks; does it have a KV connector?")
        host = urlsplit(self._server.url).hostname or ""
        routable = self._settings.advertise_host if is_loopback(host) else host
        params = bodies.with_routable_host(params, routable)
        return PrefillResponse(transfer_params_json=bodies.encode(params))

    def pulled(self, handoff_id: str) -> None:
        """Does nothing, since the two servers' connectors tell each other."""

    async def stay_in_fleet(self, worker: Worker) -> None:
        """Keeps the worker listed while its server is healthy, and joins anew after a restart."""
        while True:
            log.info("waiting for %s", self._server.url)
            while not await self._server.is_healthy():
                await asyncio.sleep(_HEALTH_INTERVAL_S)
            self._worker = await self._describe()
            self._worker.MergeFrom(worker)
            try:
                await until_first(self._membership.keep(self.member), self._until_unhealthy())
            except Unwelcome as error:
                self.status.drain_and_exit(str(error))
                await asyncio.Future()  # Returning would stop the worker before it has drained.
            log.warning("%s is not healthy, so this worker has left the fleet", self._server.url)

    def member(self) -> Member:
        return Member(worker=self._worker, status=self.status.message())

    def has_joined(self) -> bool:
        return self._membership.has_joined

    async def change_adapter(self, name: str, change: AdapterChange) -> None:
        raise EngineRefusal(403, "an attached worker serves no adapters")

    def is_dead(self) -> bool:
        return False  # A server that dies breaks its connections, which says as much.

    async def _until_unhealthy(self) -> None:
        failures = 0
        while failures < _HEALTH_FAILURES:
            await asyncio.sleep(_HEALTH_INTERVAL_S)
            failures = 0 if await self._server.is_healthy() else failures + 1

    async def _describe(self) -> Worker:
        server = await self._server.describe()
        folder = self._folder or server.root
        started_s = await self._server.started_s()
        return Worker(
            id=self._settings.worker_id,
            incarnation=secrets.token_hex(8),
            protocol_version=PROTOCOL_VERSION,
            models=server.models,
            max_model_len=server.max_model_len,
            # This is all that the server shows of itself; its own connector must check the rest.
            identity=ModelIdentity(
                weights=await asyncio.to_thread(weights.digest_of, folder, started_s),
                config=config_digest({"names": sorted(server.models)}),
            ),
            layout=Layout(page_format=f"attached/vllm-{server.version}"),
            transports=["attached"],
            may_store_responses=True,
            needs_prefill_worker=self._needs_prefill_worker,
            why_role_is_fixed="it is attached to a server whose own connector has one role",
            hostname=socket.gethostname(),
        )
