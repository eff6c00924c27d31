"""Any engine can own a handoff or take one, and a handoff may cover any prefix of a prompt."""

import asyncio
import contextlib
import json

import pytest

from harness.fleet import MARKER, Gateway, PlainServer
from harness.models import story
from harness.processes import eventually, free_port
from kvrelay.cli.source import read_registry
from kvrelay.cli.trial import relay_once
from kvrelay.fleet.document import fleet_document
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.pipe import PipeServer
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from tests.support.answers import assert_same
from tests.support.prefills import prefills_pipe

pytestmark = pytest.mark.slow


class Pair(Gateway):
    """Two stock servers with the kv_role kv_both, and their embedded registry as /fleet."""

    def __init__(self, stack, model, folder):
        self._registry, self.servers = Address("127.0.0.1", free_port()), {}
        for name in "a", "b":
            config = {"kv_connector": "KVRelayConnector", "kv_role": "kv_both"}
            config |= {"kv_port": self._registry.port}
            config |= {"kv_connector_extra_config": {"worker_id": name}}
            server = PlainServer(model, folder, ["--kv-transfer-config", json.dumps(config)])
            self.servers[name] = stack.enter_context(contextlib.closing(server))
        for server in self.servers.values():
            server.wait_until_ready()
        eventually(lambda: len(self.workers()) == 2)

    def document(self):
        return fleet_document(*read_registry([self._registry], rpc.OPEN))

    def send_marker(self, worker):
        params = {"do_remote_prefill": True}
        self.servers[worker["id"]].complete(**MARKER, kv_transfer_params=params)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, random_llama, _starting_plain_llama):
    with contextlib.ExitStack() as stack:
        yield Pair(stack, random_llama, tmp_path_factory.mktemp("both"))


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_kv_both_hands_off_in_either_direction(pair, plain_llama, salt, order):
    (owner, claimant), pin = map(pair.servers.get, order), {"do_remote_decode": True}
    with pair.counting(pulls=1, pulled_blocks=3):
        pinned = owner.complete(story(70), max_tokens=1, cache_salt=salt, kv_transfer_params=pin)
        params = pinned["kv_transfer_params"]
        answer = claimant.complete(story(70), cache_salt=salt, kv_transfer_params=params)
    assert_same(answer["choices"], plain_llama.complete(story(70))["choices"])
    worker = pair.workers()[order[1]]
    assert (worker["role"], worker["last_pull"]["prefill_worker"]) == ("both", order[0])


def test_kv_both_leaves_a_request_that_asks_for_nothing_alone(pair, salt):
    with pair.counting():
        answer = pair.servers["a"].complete(story(70), max_tokens=1, cache_salt=salt)
    assert answer["kv_transfer_params"] is None


class Editor(WorkerServiceServicer):
    """Passes a Prefills call on to a real worker, with other tokens."""

    def __init__(self, worker, token_ids):
        self._worker, self._token_ids, self._pipes = worker, token_ids, PipeServer(rpc.OPEN)

    @contextlib.asynccontextmanager
    async def serving(self):
        server = rpc.Server(pb.DESCRIPTOR, add_WorkerServiceServicer_to_server, self)
        async with self._pipes.listening(Address(LOOPBACK, 0)):
            try:
                yield str(await server.start(Address(LOOPBACK, 0)))
            finally:
                await server.stop()

    async def Prefills(self, request, context):
        async with (
            self._pipes.offer(context, pb.PrefillsResponse, pb.PrefillCommands) as caller,
            prefills_pipe(self._worker) as worker,
        ):
            editing = caller.read(lambda message: worker.write(self._edited(message)))
            await until_first(editing, worker.read(caller.write))

    def _edited(self, message):
        for command in message.commands:
            if command.HasField("start"):
                command.start.token_ids[:] = self._token_ids
        return message


async def complete_from(fleet, prefilled_ids, body):
    prefill, decode = map(fleet.workers().get, ("prefill-1", "decode-1"))
    async with Editor(prefill, prefilled_ids).serving() as endpoint:
        start = pb.Start(method="POST", path="/v1/completions", window_bytes=1 << 20)
        start.body = json.dumps(body).encode()
        start.headers[:] = b"content-type", b"application/json"
        start.prefill_peers.add(id="editor", incarnation=endpoint, endpoint=endpoint)
        events = await asyncio.to_thread(relay_once, decode["endpoint"], start, rpc.OPEN)
    return json.loads(b"".join(event.body.data for event in events))


@pytest.mark.parametrize(
    ("prefix", "counts"),
    [
        ((64, 0), {"pulls": 1, "pulled_blocks": 2}),
        ((45, 0), {"pulls": 1, "pulled_blocks": 2}),
        ((45, 1), {"identity_mismatch": 1}),
        ((130, 0), {"identity_mismatch": 1}),
    ],
    ids=["whole blocks", "part of a block", "other tokens", "longer than the prompt"],
)
def test_handoff_of_a_prefix_is_pulled_and_the_rest_is_computed(fleet, plain, salt, prefix, counts):
    options = {"temperature": 0, "max_tokens": 8, "logprobs": 1, "cache_salt": salt}
    with fleet.counting(**counts):
        answer = asyncio.run(complete_from(fleet, story(*prefix), options | {"prompt": story(120)}))
    expected = plain.http.post("/v1/completions", json=options | {"prompt": story(120)}).json()
    assert_same(answer["choices"], expected["choices"])
