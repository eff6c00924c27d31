"""Which worker a gateway asks for each kind of route, and the headers of its own replies."""

import json

import pytest

from kvrelay.net.network import Network
from kvrelay.serving_api import routes
from kvrelay_worker.transfer_params import without_transfer_params
from tests.gateway.test_forward import Replying
from tests.support.front import PATH

PREVIOUS = "previous_response_id"
STORES = {"may_store_responses": True}
HTTP = {"allowed_origins": ["https://app.example"], "allowed_methods": ["*"], "root_path": "/llm"}


class Store:
    """Answers with its name and the request's URL, unless that needs a response that it lacks."""

    def __init__(self, name, ids=(), full=False):
        self.name, self.ids, self.full, self.requests = name, ids, full, 0

    async def __call__(self, scope, receive, send):
        self.requests += 1
        body = (await receive())["body"]
        wanted = routes.stored_id(scope["path"]) or json.loads(body or "{}").get(PREVIOUS)
        status = 503 if self.full else 404 if wanted and wanted not in self.ids else 200
        said = f"{self.name} {scope['method']} {scope['path']}?{scope['query_string'].decode()}"
        await Replying(status, b"text/plain", said.encode())(scope, receive, send)


async def add_stores(front, *stores):
    for store in stores:
        await front.add_worker(store.name, app=store, described=STORES)


async def test_stored_response_is_found_at_once_by_its_id_even_while_its_worker_drains(front):
    own = routes.response_id_prefix("d2") + "ab"
    stores = Store("d1"), Store("d2", [own]), Store("d3")
    await add_stores(front, *stores)
    front.gateway.fleet.workers["d2"].ready = False
    answers = [
        await front.http.get(f"/v1/responses/{own}?stream=false"),
        await front.http.post(f"/v1/responses/{own}/cancel"),
        await front.http.post("/v1/responses", json={PREVIOUS: own}),
    ]
    assert [answer.text for answer in answers] == [
        f"d2 GET /v1/responses/{own}?stream=false",
        f"d2 POST /v1/responses/{own}/cancel?",
        "d2 POST /v1/responses?",
    ]
    assert [store.requests for store in stores] == [0, 3, 0]


async def test_any_other_id_is_asked_once_of_each_worker_that_stores(front):
    stores = Store("d1"), Store("d2"), Store("d3", ["mine"])
    await add_stores(front, *stores)
    without = await front.add_worker("d4", app=Store("d4"), running_requests=9)
    assert (await front.http.get("/v1/responses/mine")).text.startswith("d3")
    assert (await front.http.get("/v1/responses/lost")).status_code == 404
    assert [store.requests for store in (*stores, without)] == [2, 2, 2, 0]


async def test_full_worker_is_not_taken_for_a_missing_response(front):
    own = routes.response_id_prefix("d2")
    await add_stores(front, Store("d1"), Store("d2", [own], full=True))
    assert (await front.http.post("/v1/responses", json={PREVIOUS: own})).status_code == 503


async def test_tokenizer_is_that_of_the_model_that_is_named(front):
    for name in "a", "b":
        await front.add_worker(f"d-{name}", name, Store(name))
    for name in "baab":
        assert (await front.http.get("/tokenizer_info", params={"model": name})).text[0] == name
        assert (await front.http.post("/tokenize", json={"model": name})).text[0] == name
    assert "must name one" in (await front.http.get("/tokenizer_info")).text


async def test_mistyped_model_gets_the_names_of_all(front):
    for name in "a", "tuned", "b":
        await front.add_worker(f"d-{name}", name, Replying(404, b"text/plain", b"Valid: one"))
    response = await front.http.post(PATH, json={"model": "tunde"})
    assert (response.status_code, response.json()["error"]["message"]) == (
        404,
        "The model `tunde` does not exist. This fleet serves `a`, `b`, `tuned`.",
    )


async def test_route_that_changes_an_engine_is_refused_with_its_reason(front):
    app = await front.add_worker("d")
    for path, reason in routes.REFUSALS.items():
        response = await front.http.post(path)
        assert (response.status_code, response.json()["error"]["message"]) == (403, reason)
    for path in "/v1/responses/%2e%2e/cancel", "/static/..%2fsleep", "/v1/responses/a%3fb":
        assert (await front.http.get(path)).status_code == 404
    assert app.bodies == []


async def test_route_that_vllm_leaves_open_needs_the_workers_key(front, monkeypatch):
    monkeypatch.setattr("harness.app_backend.AppBackend.keys", Network(("key",)))
    await front.add_worker("d", app=Store("d"))
    for headers, status in ({}, 401), ({"authorization": "Bearer key"}, 200):
        assert (await front.http.post("/invocations", headers=headers)).status_code == status


@pytest.mark.parametrize("path", ["/ready", "/metrics", "/nothing", "/sleep", PATH])
async def test_own_reply_has_the_headers_of_a_workers(front, path):
    await front.add_worker("d", described={"http": HTTP | {"enable_request_id_headers": True}})
    for origin, allowed in ("https://app.example",) * 2, ("https://other.example", None):
        response = await front.http.get(path, headers={"origin": origin, "x-request-id": "mine"})
        assert response.headers.get("access-control-allow-origin") == allowed
        assert response.headers["x-request-id"] == "mine"
        assert len(response.headers["x-kvrelay-request-id"]) == 16


async def test_root_path_may_be_there_or_not(front):
    await front.add_worker("d", app=Store("d"), described={"http": HTTP})
    for prefix in "", "/llm":
        assert (await front.http.post(prefix + PATH)).text == f"d POST {PATH}?"
        assert (await front.http.get(f"{prefix}/ready")).status_code == 200


@pytest.mark.parametrize("root", ["", "/", "/llm"])
async def test_trailing_slash_leads_to_the_route_and_never_to_another_host(start_front, root):
    front = await start_front(public=Network(("key",)))
    await front.add_worker("d", app=Store("d"), described={"http": {"root_path": root}})
    prefix = root.rstrip("/")
    assert (await front.http.get("/health/")).headers["location"] == f"{prefix}/health"
    assert (await front.http.get("/v1/models/")).status_code == 401
    front.http.headers.update({"x-api-key": "key", "host": "other.example"})
    moved = await front.http.post(f"{prefix}{PATH}//?a=%2F")
    assert (moved.status_code, moved.headers["location"]) == (307, f"{prefix}{PATH}?a=%2F")
    assert (await front.http.post(f"{PATH}/", follow_redirects=True)).text == f"d POST {PATH}?"
    for path in "/nothing/", "//other.example/", "/%5Cother.example/", "//v1/models/":
        url = f"http://{front.gateway.http_address}{path}"
        assert (await front.http.get(url)).status_code == 404


async def test_stored_response_is_found_on_a_worker_that_now_prefills(front):
    own = routes.response_id_prefix("d2") + "ab"
    await add_stores(front, Store("d1"))
    changed = {"role": "ROLE_PREFILL", "has_decoded": True}
    await front.add_worker("d2", app=Store("d2", [own, "mine"]), described=STORES, **changed)
    never = await front.add_worker("p", app=Store("p"), described=STORES, role="ROLE_PREFILL")
    for stored in own, "mine":
        assert (await front.http.get(f"/v1/responses/{stored}")).text.startswith("d2")
        assert (await front.http.post("/v1/responses", json={PREVIOUS: stored})).text[:2] == "d2"
    assert (await front.http.get("/v1/responses/lost")).status_code == 404
    assert never.requests == 0


@pytest.mark.parametrize(
    "body",
    [
        b'{"a": 1, "kv_transfer_params": {"prompt_token_ids": [1]}}',
        b'{"a": 1, "kv_transfer_par\\u0061ms": {"prompt_token_ids": [1]}}',
        b'{"kv_transfer_params": null, "a": 1, "kv_transfer_params": {"x": NaN}}',
        '{"a": 1, "kv_transfer_params": {}}'.encode("utf-16"),
        '{"a": 1, "kv_transfer_params": {}}'.encode("utf-8-sig"),
    ],
)
def test_clients_transfer_parameters_are_taken_out_however_they_are_written(body):
    assert json.loads(without_transfer_params(body)) == {"a": 1}


@pytest.mark.parametrize("body", [b"", b"[", b"[1]", b'{"p":  "kv_transfer_params"}', b"[" * 9999])
def test_any_other_body_is_left_as_it_came(body):
    assert without_transfer_params(body) is body
