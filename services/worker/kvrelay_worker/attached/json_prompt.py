"""What an attached decode worker puts in the place of vLLM's OpenAI layer."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus

from kvrelay import openai_api
from kvrelay.reasons import Fallback, LocalPrefill
from kvrelay.tasks import Tasks, until_first
from kvrelay.v1.worker_pb2 import Header, PrefillPeer, Start
from kvrelay_worker.attached import bodies
from kvrelay_worker.attached.merge import Merger, event_json
from kvrelay_worker.attached.vllm_server import Answer, VllmServer
from kvrelay_worker.frontend.dispatcher import ROUTE, HandoffFailed
from kvrelay_worker.frontend.prefill_client import Prefiller, PrefillError
from kvrelay_worker.frontend.relayed_request import AsgiMessage
from kvrelay_worker.frontend.worker_status import Tally

log = logging.getLogger(__name__)

Send = Callable[[AsgiMessage], Awaitable[None]]

_REQUEST_ID = b"x-request-id"


@dataclass(frozen=True)
class _Request:
    path: str
    headers: openai_api.Headers
    fields: bodies.Json

    def with_id(self, request_id: str) -> "_Request":
        others = [header for header in self.headers if header[0] != _REQUEST_ID]
        return replace(self, headers=[*others, (_REQUEST_ID, request_id.encode("latin-1"))])


class AttachedDecodeApp:
    def __init__(
        self,
        server: VllmServer,
        prefiller: Prefiller,
        tally: Tally,
        min_remote_tokens: int,
        recomputes: bool,
    ) -> None:
        self._recomputes = recomputes
        self._server = server
        self._prefiller = prefiller
        self._tally = tally
        self._min_remote_tokens = min_remote_tokens

    async def __call__(
        self, scope: AsgiMessage, receive: Callable[[], Awaitable[AsgiMessage]], send: Send
    ) -> None:
        async def disconnect() -> None:
            await receive()

        await until_first(self._serve(scope, (await receive())["body"], send), disconnect())

    async def _serve(self, scope: AsgiMessage, body: bytes, send: Send) -> None:
        method, path, headers = scope["method"], scope["path"], scope["headers"]
        async with contextlib.AsyncExitStack() as stack:
            fields = bodies.parse(body) if method == "POST" else None
            if fields and path in (openai_api.COMPLETIONS, openai_api.CHAT):
                answer = await self._answer(_Request(path, headers, fields), stack)
            else:
                body = bodies.encode(fields) if fields else body
                answer = await stack.enter_async_context(
                    self._server.ask(method, path, headers, body)
                )
                if fields and path != openai_api.COUNT_TOKENS and answer.status == 200:
                    self._tally.count(LocalPrefill.OTHER_ROUTE)
            await _send_answer(answer, send)

    async def _answer(self, request: _Request, stack: contextlib.AsyncExitStack) -> Answer:
        ROUTE.get().exchange.timeline.rendered()
        # Both legs must carry one id.
        request_id = dict(request.headers).get(_REQUEST_ID, b"").decode("latin-1")
        if not request_id and "request_id" not in request.fields:
            request = request.with_id(request_id := secrets.token_hex(8))
        threshold = 0 if ROUTE.get().always_hand_off else self._min_remote_tokens
        parts = (
            bodies.split(request.fields)
            if request.path == openai_api.COMPLETIONS
            else [request.fields]
        )
        reasons = [bodies.local_reason(part, threshold) for part in parts]
        if threshold and ROUTE.get().prefill_saturated:
            reasons = [reason or LocalPrefill.PREFILL_SATURATED for reason in reasons]
        if all(reasons):
            return await self._local(request, reasons, stack)
        if len(parts) == 1:
            return await self._one_prompt(replace(request, fields=parts[0]), None, stack)
        request_id = request_id or str(request.fields["request_id"])
        async with asyncio.TaskGroup() as group:
            tasks = []
            for part, reason in zip(parts, reasons, strict=True):
                own = replace(request, fields=part).with_id(secrets.token_hex(8))
                tasks.append(group.create_task(self._one_prompt(own, reason, stack)))
        return _merged([task.result() for task in tasks], f"cmpl-{request_id}", stack)

    async def _one_prompt(
        self,
        request: _Request,
        reason: Fallback | LocalPrefill | None,
        stack: contextlib.AsyncExitStack,
    ) -> Answer:
        route = ROUTE.get()
        if reason is None and not route.peers:
            reason = route.no_peer_reason
        failure = reason
        for peer in route.peers if reason is None else ():
            try:
                if answer := await self._hand_off(peer, request, stack):
                    return answer
                log.warning("the server failed a request whose KV was to come from %s", peer.id)
                self._tally.count(failure := Fallback.PULL_FAILED)
            except PrefillError as error:
                if error.reason is Fallback.PREFILL_REFUSED:
                    reason = error.reason
                    break
                log.warning("%s did not prefill a prompt: %s", peer.id, error)
                self._tally.count(failure := error.reason)
        if self._recomputes or isinstance(reason, LocalPrefill):
            return await self._local(request, [reason], stack)
        if reason is Fallback.PREFILL_REFUSED:  # It may be the client's error.
            if (answer := await self._local(request, [reason], stack)).status != 200:
                return answer
        elif reason:
            self._tally.count(reason)
        status = HTTPStatus.SERVICE_UNAVAILABLE
        body = openai_api.error_body(status, str(HandoffFailed(str(reason or failure))))
        return Answer(status, [(b"content-type", b"application/json")], [body])

    async def _hand_off(
        self, peer: PrefillPeer, request: _Request, stack: contextlib.AsyncExitStack
    ) -> Answer | None:
        """None if the server failed before its first token."""
        headers = [Header(name=name, value=value) for name, value in request.headers]
        http = Start(
            method="POST", path=request.path, headers=headers, body=bodies.encode(request.fields)
        )
        timeline = ROUTE.get().exchange.timeline
        async with self._prefiller.prefill(peer, timeline, http=http) as prefilled:
            params = json.loads(prefilled.response.transfer_params_json)
        ROUTE.get().exchange.prefilled(peer.id)
        started_s = time.time()
        answer, code = await self._ask(request, {bodies.TRANSFER: params}, stack)
        timeline.add("pull", started_s, None, "attached", failed=code != 200)
        if code == 200:
            self._tally.count_pull(bodies.offered_blocks(params))
        return None if code == 500 else answer

    async def _local(
        self,
        request: _Request,
        reasons: Sequence[Fallback | LocalPrefill | None],
        stack: contextlib.AsyncExitStack,
    ) -> Answer:
        ROUTE.get().exchange.prefilled()
        answer, code = await self._ask(request, {}, stack)
        for reason in (
            filter(None, reasons) if code == 200 else ()
        ):  # A client's error is no fallback.
            self._tally.count(reason)
        return answer

    async def _ask(
        self, request: _Request, extra: bodies.Json, stack: contextlib.AsyncExitStack
    ) -> tuple[Answer, int]:
        """Also returns the true status: a stream begins with 200, and may then fail."""
        body = bodies.encode(request.fields | extra)
        answer = await stack.enter_async_context(
            self._server.ask("POST", request.path, request.headers, body)
        )
        if answer.events is None:
            return answer, answer.status
        # A chat sends its role, and any echo, before it looks at the engine's first output.
        preamble = 1 + bool(request.fields.get("echo")) if request.path == openai_api.CHAT else 0
        async for event in answer.events:
            answer.parts.append(event)
            chunk = event_json(event)
            if "error" in chunk:
                return answer, chunk["error"]["code"]
            if chunk and (preamble := preamble - 1) < 0:
                break
        return answer, answer.status


def _merged(answers: list[Answer], response_id: str, stack: contextlib.AsyncExitStack) -> Answer:
    if refusal := next((answer for answer in answers if answer.status != 200), None):
        return refusal
    merger = Merger(response_id)
    if answers[0].events is None:
        return replace(answers[0], parts=[merger.whole([json.loads(a.parts[0]) for a in answers])])
    readers = Tasks()
    stack.push_async_callback(readers.cancel)
    return replace(answers[0], parts=[], events=_interleaved(answers, merger, readers))


async def _interleaved(
    answers: list[Answer], merger: Merger, readers: Tasks
) -> AsyncIterator[bytes]:
    # None ends one prompt's stream. While the queue is full, the streams are not read.
    queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(len(answers))

    async def read(index: int, answer: Answer) -> None:
        try:
            async for event in answer.all_parts():
                await queue.put(merger.event(index, event))
        except Exception as error:
            await queue.put(error)
        await queue.put(None)

    for index, answer in enumerate(answers):
        readers.spawn(read(index, answer))
    for _ in answers:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    yield merger.end()


async def _send_answer(answer: Answer, send: Send) -> None:
    await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
    async for part in answer.all_parts():
        if part:
            await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})
