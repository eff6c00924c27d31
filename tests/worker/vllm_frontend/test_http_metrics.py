import httpx
from prometheus_client import REGISTRY

from kvrelay_worker.vllm_frontend.launch import entry, parse_flags
from kvrelay_worker.vllm_patches.front_end import drop_http_metrics


async def test_vllms_own_app_counts_no_http_request_and_keeps_its_other_middleware():
    args = parse_flags("model", ["--allowed-origins", '["http://page"]'])
    app = entry.build_app(args, ("generate",))
    drop_http_metrics(app)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        response = await http.get("http://worker/none", headers={"origin": "http://page"})
    assert response.headers["access-control-allow-origin"] == "http://page"
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    assert not [one for one in samples if one.name == "http_requests_total"]
