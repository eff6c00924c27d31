"""A prompt on an attached worker: a client's JSON, sent on to the server."""

import functools
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from kvrelay.fleet.reasons import Fallback
from kvrelay.serving_api import openai_api
from kvrelay.serving_api.openai_api import CLIENT_ID_HEADER
from kvrelay.v1.worker_pb2 import PrefillPeer, PrefillResponse, Start
from kvrelay_worker.attached import bodies
from kvrelay_worker.attached.vllm_server import Answer, VllmServer
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient, PullFailed
from kvrelay_worker.frontend.prompt import RemotePrefill
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from kvrelay_worker.local_prefill import PromptFacts
from kvrelay_worker.transfer_params import TRANSFER

log = logging.getLogger(__name__)


class Refused(Exception):
    """The server answered with an error, which the client is to get as it is."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class JsonPrompt:
    """The dispatcher's Prompt, KvSource and Generation, since one HTTP call does all their work.

    Its one output is the server's whole answer, which can be read until `stack` is closed.
    """

    def __init__(
        self,
        server: VllmServer,
        prefills: PrefillClient,
        status: FrontEndStatus,
        request: RelayedRequest,
        stack: AsyncExitStack,
        fields: bodies.Json,
        is_part_of_batch: bool = False,
    ) -> None:
        self._server = server
        self._prefills = prefills
        self._status = status
        self._request = request
        self._path = request.start.path
        self._fields = fields
        self._stack = stack
        # Some connectors match the two servers' requests by id, so each prompt needs one.
        self._headers = request.headers
        given = dict(request.headers).get(CLIENT_ID_HEADER, b"").decode("latin-1")
        self.request_id = given or str(fields.get("request_id", ""))
        if is_part_of_batch or not self.request_id:
            self.request_id = secrets.token_hex(8)
            others = [header for header in request.headers if header[0] != CLIENT_ID_HEADER]
            self._headers = [*others, (CLIENT_ID_HEADER, self.request_id.encode())]

    def facts(self) -> PromptFacts:
        return bodies.facts(self._path, self._fields)

    async def is_valid(self) -> bool:
        return True  # A server has no call that checks a request without running it.

    @asynccontextmanager
    async def prefill_on(self, peer: PrefillPeer) -> AsyncIterator[RemotePrefill[Answer]]:
        headers = openai_api.flattened(self._headers)
        body = bodies.encode(self._fields)
        http = Start(method="POST", path=self._path, headers=headers, body=body)
        async with self._prefills.prefill(
            peer, {"http": http}, self._request.timeline
        ) as prefilled:
            yield RemotePrefill(functools.partial(self._pull, prefilled.response))

    async def compute(self) -> None:
        if await self._submit({}) != 200:
            raise Refused(self.answer)

    async def outputs(self) -> AsyncGenerator[Answer, None]:
        yield self.answer

    async def _pull(self, response: PrefillResponse) -> None:
        params = json.loads(response.transfer_params_json)
        started_s = time.time()
        status = await self._submit({TRANSFER: params})
        self._request.timeline.add("pull", started_s, None, "attached", failed=status != 200)
        if status == 500:
            log.warning("the server failed a request whose KV it was to pull")
            self._status.count(Fallback.PULL_FAILED)
            raise PullFailed(Fallback.PULL_FAILED)
        if status != 200:
            raise Refused(self.answer)
        self._status.count_pull(bodies.offered_blocks(params))

    async def _submit(self, extra: bodies.Json) -> int:
        """Sends the request, with `extra` fields, to the server. Returns its real HTTP status.

        A stream begins with 200 and may still fail at its first token, so this reads that far.
        """
        body = bodies.encode(self._fields | extra)
        call = self._server.ask("POST", self._path, self._headers, body)
        answer = await self._stack.enter_async_context(call)
        self.answer = answer
        if answer.events is None or self._path not in bodies.HANDOFF_ROUTES:
            return answer.status
        # A chat sends its role, and any echo, before it looks at the engine's first output.
        preamble_events = 0
        if self._path == openai_api.CHAT:
            preamble_events = 2 if self._fields.get("echo") else 1
        async for event in answer.events:
            answer.parts.append(event)
            chunk = bodies.event_json(event)
            if "error" in chunk:
                return int(chunk["error"]["code"])
            if chunk:
                if not preamble_events:
                    break
                preamble_events -= 1
        return answer.status
