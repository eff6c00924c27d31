"""Plays a relayed request to an ASGI application in this process, as a web server would."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from kvrelay_worker.frontend.request.relayed_request import RelayedRequest

Message = MutableMapping[str, Any]
AsgiApp = Callable[
    [Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]],
    Awaitable[None],
]


async def play(app: AsgiApp, request: RelayedRequest) -> None:
    """Runs the application on a request, and writes its response back to the gateway."""
    start = request.start
    unread: list[Message] = [{"type": "http.request", "body": start.body, "more_body": False}]

    async def receive() -> Message:
        if unread:
            return unread.pop()
        # vLLM stops generating when it reads `http.disconnect`, not when its task is cancelled.
        await request.over.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            request.respond(message["status"], message["headers"])
        else:
            await request.write(message.get("body", b""), is_last=not message.get("more_body"))

    scope = {
        "type": "http",
        # From 2.4 on, Starlette no longer listens for a disconnect while it streams.
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": start.method,
        "path": start.path,
        "raw_path": start.path.encode(),
        "query_string": start.query,
        "root_path": "",
        "headers": request.headers,
    }
    await app(scope, receive, send)
