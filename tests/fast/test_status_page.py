"""The page at /, in headless Chromium."""

import asyncio
import re

import pytest

from kvrelay.v1 import fleet_pb2, registry_pb2
from tests.support.front import PATH, until
from tests.support.tools import browse

MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.mark.slow
async def test_page_shows_the_fleet_its_pins_and_its_requests_and_names_stay_text(front, tmp_path):
    await front.add_worker(f"d{MARKUP}", MARKUP, fallbacks={"pull_failed": 2})
    request_id = (await front.http.post(PATH, json={})).headers["x-kvrelay-request-id"]
    handoff = fleet_pb2.Handoff(
        id="h",
        digest=b"d",
        secret=b"s",
        owner={"id": MARKUP},
        origin={"request_id": "pinner"},
        block_tables=[{"block_ids": [41, 7]}],
    )
    await front.registry.PublishHandoff(registry_pb2.PublishHandoffRequest(handoff=handoff))
    page = await asyncio.to_thread(
        browse, f"http://{front.gateway.http_address}/", tmp_path, "--dump-dom"
    )
    shown = page.partition("<script>")[0]
    for text in (
        "<title>kvrelay<",
        "pull_failed",
        request_id,
        "pinner",
        "41, 7",
        "<path d=",
        "&lt;img src=x",
    ):
        assert text in shown
    assert "<img" not in shown
    assert not re.search(r"(src|href)=.?(https?:)?//", page)


@pytest.mark.slow
async def test_stock_server_with_both_roles_is_on_both_sides_and_not_behind_the_gateway(
    front, tmp_path
):
    for name, pulled_from in ("one", ""), ("two", "one"):
        worker = {"id": name, "incarnation": "1", "role": fleet_pb2.ROLE_BOTH}
        status = {"last_pull": {"prefill_worker_id": pulled_from}}
        await front.registry.Join(registry_pb2.JoinRequest(worker=worker, status=status))
    await until(lambda: len(front.gateway.fleet.workers) == 2)
    page = await asyncio.to_thread(
        browse, f"http://{front.gateway.http_address}/", tmp_path, "--dump-dom"
    )
    shown = page.partition("<script>")[0]
    assert re.findall(r"<b[^>]*>(\w+)</b> both", shown) == ["one", "two", "one", "two"]
    assert re.findall(r'<path [^>]*class="(\w*)"', shown) == ["pulled"]
