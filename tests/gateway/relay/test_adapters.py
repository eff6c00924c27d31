"""Changes of adapters that cannot take effect everywhere. No engine is involved."""

from kvrelay.serving_api.openai_api import LOAD_ADAPTER
from kvrelay.v1 import registry_pb2
from kvrelay.v1.fleet_pb2 import AdapterChange, Worker
from kvrelay_worker.frontend.backend import EngineRefusal
from tests.support.front import PATH

LOAD = {"lora_name": "a", "lora_path": "/new"}


class Holder:
    """It starts with an old adapter `a`, and lists each change, as a worker does."""

    def __init__(self, front, name, has_files):
        self._front, self._name, self._has_files = front, name, has_files

    async def __call__(self, scope, receive, send):
        if scope["path"] == LOAD_ADAPTER:
            await self.change_adapter(
                "a", AdapterChange(changed_unix_us=1, path="/new", digest="2")
            )
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": self._name.encode()})

    async def change_adapter(self, name, change):
        if not self._has_files:
            raise EngineRefusal(404, "no such folder")
        await self.describe(adapters={name: change.digest}, adapter_changes={name: change})

    async def describe(self, **fields):
        member = self._front.gateway.fleet.workers[self._name].member
        request = registry_pb2.JoinRequest(worker=member.worker, status=member.status)
        request.worker.MergeFrom(Worker(**fields))
        await self._front.registry.Join(request)


async def add(front, name, has_files=True, is_allowed=True, **status):
    app = Holder(front, name, has_files)
    await front.add_worker(name, "m", app, described={"changes_adapters": is_allowed}, **status)
    await app.describe(models=["a"], adapters={"a": "1"})


async def test_change_is_refused_unless_every_worker_allows_it(front):
    await add(front, "d1")
    await add(front, "d2", is_allowed=False)
    refusal = await front.http.post(LOAD_ADAPTER, json=LOAD)
    assert refusal.status_code == 403
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. d2 lacks it" in refusal.text


async def test_worker_that_cannot_follow_is_named_and_gets_no_request_for_the_adapter(front):
    await add(front, "d1")
    await add(front, "d2", running_requests=1)
    await add(front, "d3", has_files=False, running_requests=2)
    failure = await front.http.post(LOAD_ADAPTER, json=LOAD)
    assert failure.status_code == 502
    assert "d3: cannot change the adapter 'a': no such folder" in failure.text
    (model,) = (await front.http.get("/fleet")).json()["models"]
    assert "has not reached d3" in model["problems"][0]

    front.gateway.fleet.workers["d3"].in_flight = -9
    answers = [await front.http.post(PATH, json={"model": name}) for name in "am"]
    front.gateway.fleet.workers["d3"].in_flight = 0
    assert [answer.text for answer in answers] == ["d1", "d3"]
