"""A real registry, gateway and relay, before a small ASGI application in vLLM's place."""

import asyncio
import contextlib
import json

import httpx
import msgspec

from harness.app_backend import serving_app
from kvrelay import Client
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.tasks import Tasks
from kvrelay.v1 import fleet_pb2, registry_pb2
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_gateway.server import GatewaySettings, open_gateway
from kvrelay_registry.server import open_registry

ANY_PORT = Address(LOOPBACK, 0)
PATH = "/v1/completions"


async def until(check):
    async with asyncio.timeout(10):
        while not check():
            await asyncio.sleep(0.01)


class App:
    """Echoes a request, unless its prompt is "hang", "flood" or "crash"."""

    def __init__(self, name, model):
        self.name, self.model = name, model
        self.bodies = []
        self.disconnects = 0
        self.flooded_bytes = 0

    async def __call__(self, scope, receive, send):
        async def respond(status, content_type, body, more=False):
            headers = [(b"content-type", content_type), (b"x-worker", self.name.encode())]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body, "more_body": more})

        body = (await receive())["body"]
        self.bodies.append(body)
        if scope["path"] == "/v1/models":
            await respond(
                200, b"application/json", json.dumps({"data": [{"id": self.model}]}).encode()
            )
        elif b"hang" in body or b"flood" in body or b"crash" in body:
            chunk = {"id": "1", "model": self.model, "choices": [{"index": 0, "text": "one"}]}
            await respond(
                200, b"text/event-stream", b"data: %s\n\n" % json.dumps(chunk).encode(), True
            )
            if b"crash" in body:
                raise RuntimeError("a crash that the test asked for")
            left = asyncio.ensure_future(receive())
            while b"flood" in body and not left.done():
                await send(
                    {"type": "http.response.body", "body": bytes(1 << 16), "more_body": True}
                )
                self.flooded_bytes += 1 << 16
                await asyncio.sleep(0)
            assert (await left)["type"] == "http.disconnect"
            self.disconnects += 1
        else:
            await respond(418, b"application/octet-stream", body)


class Counting:
    """Streams the numbers up to its prompt's, and journals them as a worker does.

    It pauses before the number `pause_at`, until the client or the gateway leaves.
    """

    def __init__(self, name, pause_at=None):
        self.name, self.pause_at = name, pause_at
        self.requests = 0

    async def __call__(self, scope, receive, send):
        self.requests += 1
        request = json.loads((await receive())["body"])
        scope["relayed"].journal.next_prompt()
        kind = b"text/event-stream" if request.get("stream") else b"text/plain"
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]}
        )
        for number in range(int(request["prompt"][0])):
            if number == self.pause_at:
                await receive()
                return
            choices = [{"index": 0, "text": f"{number} "}]
            chunk = {"id": self.name, "created": 1, "model": "m", "choices": choices}
            event = b"data: %s\n\n" % msgspec.json.encode(chunk)
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


class Front:
    async def start(self, stack, cluster=rpc.OPEN, **settings):
        self._stack, self._cluster, tasks = stack, cluster, Tasks()
        registry = await stack.enter_async_context(open_registry(ANY_PORT, network=cluster))
        self.registry_at, self.registry_address = registry.address, str(registry.address)
        self.gateway_stack = await stack.enter_async_context(contextlib.AsyncExitStack())
        self.gateway = await self.gateway_stack.enter_async_context(
            open_gateway(GatewaySettings([registry.address], cluster=cluster, **settings))
        )
        stack.push_async_callback(tasks.cancel)
        tasks.spawn(registry.run())
        channel = await stack.enter_async_context(rpc.channel(self.registry_address, cluster))
        self.registry = RegistryServiceStub(channel)
        client = httpx.AsyncClient(
            base_url=f"http://{self.gateway.http_address}", trust_env=False, timeout=20
        )
        self.http = await stack.enter_async_context(client)
        self.grpc = stack.enter_context(Client(str(self.gateway.grpc_address), timeout_s=20))
        return self

    async def add_worker(
        self, name, model="m", app=None, max_requests=100, described=None, **status
    ):
        app = app or App(name, model)
        serving = serving_app(app, max_requests, self._cluster)
        app.server, app.endpoint = await self._stack.enter_async_context(serving)
        await self.join(name, app.endpoint, model, described, **status)
        return app

    async def join(self, name, endpoint, model="m", described=None, **status):
        """Lists a decode worker. `described` holds more fields of its Worker message."""
        worker = fleet_pb2.Worker(
            id=name,
            incarnation="1",
            protocol_version=PROTOCOL_VERSION,
            endpoint=endpoint,
            models=[model],
            **described or {},
        )
        status = {"role": fleet_pb2.ROLE_DECODE} | status
        status = fleet_pb2.WorkerStatus(state=fleet_pb2.WORKER_STATE_READY, **status)
        await self.registry.Join(registry_pb2.JoinRequest(worker=worker, status=status))
        await until(lambda: name in self.gateway.fleet.workers)

    def in_flight(self):
        return sum(view.in_flight for view in self.gateway.fleet.workers.values())
