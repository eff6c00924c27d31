"""WorkerService on an attached prefill worker: the first step of the exchange."""

import json

import aiohttp
import grpc

from kvrelay import openai_api, rpc
from kvrelay.errors import first_line
from kvrelay.openai_api import BYTES_PER_TOKEN
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_worker.attached import bodies
from kvrelay_worker.attached.vllm_server import VllmServer
from kvrelay_worker.frontend.backend import EngineRefusal, admitted, unless_silent
from kvrelay_worker.frontend.servicer import Servicer
from kvrelay_worker.frontend.worker_status import Tally


class AttachedPrefillService(Servicer):
    def __init__(
        self, server: VllmServer, routable_host: str, tally: Tally, peer_timeout_s: float
    ) -> None:
        self._peer_timeout_s = peer_timeout_s
        self.incarnation = ""
        self._server = server
        self._routable_host = routable_host
        super().__init__(tally)

    async def Prefill(  # type: ignore[override]
        self, request: pb.PrefillRequest, context: rpc.Context
    ) -> None:
        if request.incarnation != self.incarnation:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has restarted")
        try:
            with admitted(self._tally, len(request.http.body) // BYTES_PER_TOKEN):
                work = self._compute(request.http)
                params = await unless_silent(work, self._server.silent_s, self._peer_timeout_s)
        except EngineRefusal as refusal:
            await context.abort(refusal.code, str(refusal))
        except aiohttp.ClientError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"its server: {first_line(error)}")
        params = bodies.with_routable_host(params, self._routable_host)
        await context.write(pb.PrefillResponse(transfer_params_json=bodies.encode(params)))

    async def _compute(self, http: pb.Start) -> bodies.Json:
        request = bodies.parse(http.body)
        if request is None or http.path not in (openai_api.COMPLETIONS, openai_api.CHAT):
            raise EngineRefusal(400, "an attached worker takes only a completion or a chat")
        headers = [(header.name, header.value) for header in http.headers]
        leg = bodies.encode(bodies.prefill_leg(request))
        async with self._server.ask("POST", http.path, headers, leg) as answer:
            if answer.status != 200:
                raise EngineRefusal(answer.status, f"its server answered {answer.status}")
            params = json.loads(b"".join(answer.parts)).get(bodies.TRANSFER)
        if not isinstance(params, dict) or not params.get("do_remote_prefill"):
            raise EngineRefusal(500, "its server offered no blocks; does it have a KV connector?")
        return params
