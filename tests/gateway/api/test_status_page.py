"""The page at /, in headless Chromium. Each test leaves screenshots in its folder."""

import pytest
from playwright.async_api import async_playwright, expect

from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net.network import Network
from kvrelay.v1 import fleet_pb2, registry_pb2
from tests.gateway.test_forward import Replying
from tests.support.front import PATH
from tests.support.tools import tool

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=document.title='run'>"
TCP = {"transports": ["tcp"]}
PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1200, "height": 800}


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=tool("chromium"))
        yield await browser.new_page(viewport=DESKTOP)
        await browser.close()


async def visit(page, front):
    await page.goto(f"http://{front.gateway.http_address}/")


async def join_prefill(front, name, model="m", **status):
    worker = {
        "id": name,
        "incarnation": "1",
        "protocol_version": PROTOCOL_VERSION,
        "models": [model],
    }
    status |= {"state": fleet_pb2.WORKER_STATE_READY, "role": fleet_pb2.ROLE_PREFILL}
    await front.registry.Join(registry_pb2.JoinRequest(worker=worker | TCP, status=status))


async def test_page_shows_the_fleet_its_pins_and_its_requests_and_names_stay_text(front, page):
    await front.add_worker(
        f"d{MARKUP}",
        MARKUP,
        fallbacks={"pull_failed": 2},
        failed_loans={"lender_busy": 1},
        borrowed_blocks=9,
    )
    request_id = (await front.http.post(PATH, json={})).headers["x-kvrelay-request-id"]
    handoff = fleet_pb2.Handoff(
        id="h",
        digest=b"d",
        secret=b"s",
        owner={"id": MARKUP},
        origin={"request_id": "pinner"},
        is_loan=True,
        block_tables=[{"block_ids": [41, 7]}],
    )
    await front.registry.PublishHandoff(registry_pb2.PublishHandoffRequest(handoff=handoff))
    await visit(page, front)
    for text in "pull_failed", request_id, "pinner", "41, 7", f"d{MARKUP} ready":
        await expect(page.locator("body")).to_contain_text(text)
    for text in "lender_busy", "9 blocks borrowed", "(a loan)":
        await expect(page.locator("body")).to_contain_text(text)
    await expect(page.locator(".plots svg")).to_have_count(6)
    assert (await page.locator("img").count(), await page.title()) == (0, "kvrelay")


async def test_trouble_leads_and_stands_out(front, page, tmp_path):
    await join_prefill(front, "p-a", "a")
    await front.add_worker("d-a", "a", Replying(200, b"text/plain", b"fine"), described=TCP)
    lost = await front.add_worker("d-b", "b")
    await lost.server.stop()
    await front.registry.Leave(registry_pb2.LeaveRequest(worker_id="d-b", incarnation="1"))
    for model in "ab":
        await front.http.post(PATH, json={"model": model})
    await visit(page, front)
    await expect(page.locator("#summary")).to_have_text("b is down.")
    await expect(page.locator(".model h2")).to_have_text(["bdown", "ahealthy"])
    await expect(page.locator(".model.down .problems")).to_contain_text("No decode worker is ready")
    await expect(page.locator(".card.lost")).to_contain_text("d-b")
    await expect(page.locator(".request b")).to_have_text(["503 failed", "200 ok"])
    colors = "rows => rows.map(row => getComputedStyle(row).backgroundColor)"
    assert len(set(await page.locator(".request").evaluate_all(colors))) == 2
    await page.screenshot(path=tmp_path / "trouble.png", full_page=True)


async def test_two_hundred_workers_fit_a_phone(front, page, tmp_path):
    app = await front.add_worker("decode-0", described=TCP)
    for n in range(100):
        await join_prefill(front, f"prefill-{n}", running_requests=n % 7)
        await front.join(f"decode-{n}", app.endpoint, described=TCP, running_requests=n % 11)
    await front.registry.Leave(registry_pb2.LeaveRequest(worker_id="prefill-42", incarnation="1"))
    await front.http.post(PATH, json={})
    await page.set_viewport_size(PHONE)
    await visit(page, front)
    await expect(page.locator(".tiles button")).to_have_count(200)
    await page.get_by_title("decode-7:").click()
    await expect(page.locator(".card b")).to_have_text(["prefill-42", "decode-7"])
    await expect(page.locator(".plots")).to_be_visible()
    await page.screenshot(path=tmp_path / "phone.png", full_page=True)
    size = await page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert size[0] <= PHONE["width"] and size[1] < 2 * PHONE["height"]
    assert (await page.locator(".request code").bounding_box())["height"] < 25  # It is one line.


async def test_refresh_keeps_the_selection_and_the_key(start_front, page):
    front = await start_front(public=Network(("key",)))
    front.http.headers["x-api-key"] = "key"
    await front.add_worker("d")
    first = (await front.http.post(PATH, json={})).headers["x-kvrelay-request-id"]
    await visit(page, front)
    await page.get_by_label("API key").fill("key")
    for number, (selector, text) in enumerate([(".card b", "d"), (".request code", first)]):
        await page.locator(selector, has_text=text).first.select_text()
        for _ in range(31 * number):  # They would push its row out.
            await front.http.post(PATH, json={})
        await join_prefill(front, f"p{number}")
        await expect(page.locator(".card", has_text=f"p{number}")).to_be_visible()
        assert await page.evaluate("getSelection().toString()") == text
    await front.gateway_stack.aclose()
    await expect(page.locator("#summary")).to_have_text("The gateway does not answer.")
