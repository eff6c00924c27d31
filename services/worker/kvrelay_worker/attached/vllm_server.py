"""HTTP calls to the attached server."""

import contextlib
import math
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.errors import SetupError, first_line
from kvrelay.net.network import Network
from kvrelay.serving_api import openai_api

# These describe one connection, or a body that kvrelay frames anew.
_OWN_HEADERS = {
    *(b"host", b"connection", b"keep-alive", b"upgrade", b"te", b"expect", b"date", b"server"),
    *(b"content-length", b"transfer-encoding", b"accept-encoding", b"content-encoding"),
}
# Under vLLM's 5 s, so that no request is sent on a connection that it is just closing.
_KEEP_ALIVE_S = 2.0
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)


@dataclass
class Answer:
    """An HTTP response of the server."""

    status: int
    headers: openai_api.Headers
    # The whole body, or the events of a stream that have been read so far.
    parts: list[bytes]
    # The rest of a stream's events.
    events: AsyncIterator[bytes] | None = None

    async def all_parts(self) -> AsyncIterator[bytes]:
        for part in self.parts:
            yield part
        if self.events:
            async for event in self.events:
                yield event


@dataclass(frozen=True)
class Description:
    """What a server says of itself."""

    models: list[str]
    # The name or path that the server loaded.
    root: str
    version: str
    # 0: the server does not say.
    max_model_len: int


class VllmServer:
    """An HTTP client of the vLLM server that this worker is attached to."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.keys = Network(tuple(filter(None, [os.environ.get("VLLM_API_KEY")])))
        self._asked_at: float | None = None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def ask(
        self, method: str, path: str, headers: openai_api.Headers, body: bytes
    ) -> AsyncIterator[Answer]:
        """Sends a request, and yields its answer. Raises aiohttp.ClientError.

        Leaving the block early hangs up, which stops the generation.
        """
        sent = [(name.decode(), value.decode("latin-1")) for name, value in _passed_on(headers)]
        async with self._session.request(
            method, self.url + path, headers=sent, data=body or None, allow_redirects=False
        ) as response:
            got = _passed_on([(name.lower(), value) for name, value in response.raw_headers])
            if response.content_type == "text/event-stream":
                yield Answer(response.status, got, [], _events(response))
            else:
                yield Answer(response.status, got, [await response.read()])

    def silent_s(self) -> float:
        """The time since it first failed a health check, or left one unanswered."""
        return 0 if self._asked_at is None else time.monotonic() - self._asked_at

    async def is_healthy(self) -> bool:
        self._asked_at = self._asked_at or time.monotonic()
        try:
            async with self._session.get(f"{self.url}/health", timeout=_PROBE_TIMEOUT) as response:
                if response.ok:
                    self._asked_at = None
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def describe(self) -> Description:
        try:
            cards = (await self._get(openai_api.MODELS))["data"]
            version = (await self._get("/version"))["version"]
            # Adapters have a parent. They are left out, as the other role may lack them.
            names = [card["id"] for card in cards if not card.get("parent")]
            root = cards[0].get("root") or names[0]
            limit = cards[0].get("max_model_len") or 0
            return Description(names, root, version, limit)
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            if getattr(error, "status", None) == 401:
                raise SetupError(f"{self.url} wants an API key; set VLLM_API_KEY") from None
            raise SetupError(f"{self.url} is not a vLLM server: {first_line(error)}") from None

    async def started_s(self) -> float:
        """The Unix time of its start. Infinite if it does not tell, as with several front ends."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get(f"{self.url}/metrics", timeout=_PROBE_TIMEOUT) as got:
                for family in text_string_to_metric_families(await got.text()):
                    if family.name == "process_start_time_seconds":
                        return family.samples[0].value
        return math.inf

    async def _get(self, path: str) -> Any:
        headers = [("authorization", f"Bearer {key}") for key in self.keys.tokens]
        async with self._session.get(
            self.url + path, headers=headers, timeout=_PROBE_TIMEOUT
        ) as got:
            got.raise_for_status()
            return await got.json()


def _passed_on(headers: openai_api.Headers) -> openai_api.Headers:
    return [(name, value) for name, value in headers if name not in _OWN_HEADERS]


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    rest = b""
    async for data in response.content.iter_any():
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            yield event + b"\n\n"
