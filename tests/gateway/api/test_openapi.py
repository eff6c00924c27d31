"""What /docs and /openapi.json say of the gateway. test_status_page.py opens /docs in a browser."""

import json

from kvrelay.net.network import Network
from tests.gateway.test_forward import Replying
from tests.support.front import PATH

BODY = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Completion"}}}}


class Documented:
    """Serves an OpenAPI document as vLLM's FastAPI does, and answers anything else with a word."""

    def __init__(self, *more_paths):
        self.more_paths, self.asked = more_paths, 0

    async def __call__(self, scope, receive, send):
        body = b'"served"'
        if scope["path"] == "/openapi.json":
            self.asked += 1
            posts = "/sleep", "/a-plugins-route", "/v1/responses/{response_id}/cancel"
            paths = {path: {"post": {}} for path in (*posts, *self.more_paths)}
            paths |= {PATH: {"post": {"requestBody": BODY, "responses": {"200": {}}}}}
            paths |= {path: {"get": {"summary": "vLLM's"}} for path in ("/health", "/version")}
            schemas = {"Completion": {"type": "object", "properties": {"prompt": {}}}}
            document = {"info": {"title": "FastAPI"}, "paths": paths}
            body = json.dumps(document | {"components": {"schemas": schemas}}).encode()
        await Replying(200, b"application/json", body)(scope, receive, send)


async def test_document_has_what_the_gateway_serves_and_says_truly_what_needs_the_key(start_front):
    front = await start_front(public=Network(("key",)))
    alone = (await front.http.get("/openapi.json")).json()
    assert {PATH, "/fleet", "/ready"} <= alone["paths"].keys()
    apps = [Documented(), Documented("/v1/audio/transcriptions")]
    for name, app in zip("ab", apps, strict=True):
        await front.add_worker(f"d-{name}", name, app)
    for path in "/docs", "/redoc", "/static/swagger-ui.css", "/openapi.json":
        response = await front.http.get(path)
        assert response.status_code == 200
    document = response.json()
    paths = document["paths"]
    assert (document["info"]["title"], [app.asked for app in apps]) == ("kvrelay gateway", [1, 1])
    assert paths[PATH]["post"]["requestBody"] == BODY and document["components"]["schemas"]
    assert {"/v1/audio/transcriptions", "/v1/responses/{response_id}/cancel"} <= paths.keys()
    assert paths["/health"]["get"]["tags"] == ["Gateway"]
    assert not {"/sleep", "/a-plugins-route"} & paths.keys()
    for path, operations in paths.items():
        ((method, operation),) = operations.items()
        response = await front.http.request(method, path.replace("{response_id}", "x"))
        assert response.status_code == (401 if operation["security"] else 200), path


async def test_workers_that_disable_their_docs_disable_the_gateways(front):
    await front.add_worker("d", app=Replying(404, b"application/json", b"{}"))
    assert [(await front.http.get(p)).status_code for p in ("/docs", "/openapi.json")] == [404, 404]
