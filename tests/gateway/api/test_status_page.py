"""The pages at / and /docs, in headless Chromium. Tests leave screenshots in their folders."""

import asyncio
import contextlib
import re

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net.network import Network
from kvrelay.v1 import fleet_pb2, registry_pb2
from kvrelay_gateway.monitoring import trends
from tests.gateway.api.test_openapi import Documented
from tests.gateway.monitoring.test_requests import STAGES_MS, add_pair
from tests.gateway.test_forward import Replying
from tests.support.front import PATH, Front
from tests.support.tools import tool

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

MARKUP = "<img src=x onerror=document.title='run'>"
TCP = {"transports": ["tcp"]}
PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1200, "height": 800}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=tool("chromium"))
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    async with await browser.new_page(viewport=DESKTOP) as page:
        yield page


@pytest_asyncio.fixture(loop_scope="module")
async def start_front(monkeypatch):
    """As for other tests, but on the browser's event loop, and with plots that fill sooner."""
    monkeypatch.setattr(trends, "INTERVAL_S", 0.5)
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **settings: Front().start(stack, **settings)


@pytest_asyncio.fixture(loop_scope="module")
async def front(start_front):
    return await start_front()


async def visit(page, front, path="/"):
    await page.goto(f"http://{front.gateway.http_address}{path}")


async def leave(front, name):
    await front.registry.Leave(registry_pb2.LeaveRequest(worker_id=name, incarnation="1"))


async def assert_fits_a_phone(page, screens):
    width, height = await page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert width <= PHONE["width"] and height < screens * PHONE["height"]


async def join_prefill(front, name, model="m", **status):
    worker = {
        "id": name,
        "incarnation": "1",
        "protocol_version": PROTOCOL_VERSION,
        "endpoint": "127.0.0.1:1",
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
    response = await front.http.post(PATH, json={}, headers={"x-request-id": MARKUP})
    request_id = response.headers["x-kvrelay-request-id"]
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
    await page.get_by_label("Find a request").fill(MARKUP)
    await expect(page.locator("#found")).to_contain_text(f"X-Request-Id: {MARKUP}")
    await expect(page.locator(".plots svg")).to_have_count(6)
    assert (await page.locator("img").count(), await page.title()) == (0, "kvrelay")


async def test_trouble_leads_and_stands_out(front, page, tmp_path):
    await join_prefill(front, "p-a", "a")
    await front.add_worker("d-a", "a", Replying(200, b"text/plain", b"fine"), described=TCP)
    lost = await front.add_worker("d-b", "b")
    await lost.server.stop()
    await leave(front, "d-b")
    for model in "ab":
        await front.http.post(PATH, json={"model": model})
    await visit(page, front)
    await expect(page.locator("#summary")).to_contain_text("b is down. No decode worker is ready")
    await expect(page.locator(".model h2")).to_have_text(["bdown", "ahealthy"])
    await expect(page.locator(".model.down .problems")).to_contain_text("No decode worker is ready")
    await expect(page.locator(".card.lost")).to_contain_text("d-b")
    await expect(page.locator("#requests b")).to_have_text(["503 failed", "200 ok"])
    colors = "rows => rows.map(row => getComputedStyle(row).backgroundColor)"
    assert len(set(await page.locator("#requests .request").evaluate_all(colors))) == 2
    await page.screenshot(path=tmp_path / "trouble.png", full_page=True)


async def test_two_hundred_workers_fit_a_phone_with_the_troubled_in_sight(front, page, tmp_path):
    app = await front.add_worker("decode-0", described=TCP)
    troubles = {
        "decode-50": {"quarantined_blocks": 20},
        "decode-60": {"fallbacks": {"checksum_mismatch": 2}},
        "prefill-70": {"saturated": True},
    }
    for n in range(100):
        prefill, decode = f"prefill-{n}", f"decode-{n}"
        await join_prefill(front, prefill, running_requests=n % 7, **troubles.get(prefill, {}))
        status = {"running_requests": n % 11} | troubles.get(decode, {})
        await front.join(decode, app.endpoint, described=TCP, **status)
    await leave(front, "prefill-42")
    await front.http.post(PATH, json={})
    await page.set_viewport_size(PHONE)
    await visit(page, front)
    await expect(page.locator(".tiles button")).to_have_count(200)
    await expect(page.locator(".tiles .troubled")).to_have_count(3)
    await page.get_by_title("decode-7:").click()
    cards = ["prefill-42", "prefill-70", "decode-7", "decode-50", "decode-60"]
    await expect(page.locator(".card b")).to_have_text(cards)
    await expect(page.locator(".plots")).to_be_visible()
    await page.screenshot(path=tmp_path / "phone.png", full_page=True)
    await assert_fits_a_phone(page, screens=2.5)
    assert (await page.locator("#requests code").bounding_box())["height"] < 25  # It is one line.

    for n in range(2, 100):
        await leave(front, f"decode-{n}")
    await expect(page.locator("#summary")).to_contain_text("lost 98 decode workers and 1 prefill")
    await page.screenshot(path=tmp_path / "lost.png", full_page=True)
    await assert_fits_a_phone(page, screens=2.5)


async def test_rollout_shows_versions_and_who_starts_and_who_waits(front, page, tmp_path):
    async def join(name, weights, state, **status):
        worker = {"id": name, "incarnation": name, "protocol_version": PROTOCOL_VERSION}
        worker |= {"models": ["m"], "hostname": "node-1", "identity": {"weights": weights}}
        status |= {"state": f"WORKER_STATE_{state}", "role": "ROLE_DECODE"}
        await front.registry.Join(registry_pb2.JoinRequest(worker=worker, status=status))

    await join("d-next:starting", "", "STARTING")
    await visit(page, front)
    await expect(page.locator("#summary")).to_have_text("1 worker starting.")
    await join("d-old", "old", "DRAINING", running_requests=3, stranded_requests=3)
    await join("d-new", "new", "READY")
    await expect(page.locator(".notes li")).to_contain_text(["2 versions", "waits for 3 requests"])
    await expect(page.locator(".card")).to_contain_text(["ready", "loading", "finishing 3"])
    assert len(set(await page.locator(".version").all_inner_texts())) == 2
    await page.screenshot(path=tmp_path / "rollout.png", full_page=True)


async def test_slow_and_stuck_requests_stay_in_sight_and_a_tap_says_why(
    start_front, page, tmp_path
):
    front = await start_front(max_requests=50)
    await add_pair(front)
    await page.set_viewport_size(PHONE)
    async with front.http.stream("POST", PATH, json={"stalls_after": 0}):
        slow = await front.http.post(PATH, json={"stages_ms": STAGES_MS | {"prefill_queue": 1200}})
        slow_id = slow.headers["x-kvrelay-request-id"]
        await asyncio.gather(*(front.http.post(PATH, json={}) for _ in range(40)))
        await visit(page, front)
        await expect(page.locator("#requests .request")).to_have_count(30)
        await expect(page.locator("#requests")).not_to_contain_text(slow_id)
        await expect(page.locator(".plots figure").nth(1)).to_contain_text(
            re.compile(r"p99 1.\d s")
        )
        await page.locator("#running .request").click()
        await expect(page.locator(".why")).to_contain_text("d1, which was offered p1")
        await page.locator("#slowest .request").first.click()
        await expect(page.locator(".why p")).to_contain_text("waiting in the queue of p1")
        await expect(page.locator(".why")).to_contain_text("generating on d1")
        await page.screenshot(path=tmp_path / "slow.png", full_page=True)
        await assert_fits_a_phone(page, screens=6)
    await visit(page, front, f"/#id={slow_id}")
    await expect(page.locator("#found .why p")).to_contain_text("It spent 1.2 s of")
    await expect(page.locator("#found .why")).to_be_in_viewport()
    await page.get_by_label("Find a request").fill("another")
    await expect(page.locator("#found")).to_contain_text("Ask the other gateways")


async def test_refusals_reach_the_headline_and_the_plots(start_front, page, tmp_path):
    front = await start_front(max_requests=1)
    await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": "hang"}):
        for _ in range(8):
            await front.http.post(PATH, json={})
        await visit(page, front)
        await expect(page.locator("#summary")).to_contain_text("8 refused for lack of room")
        await expect(page.locator(".plots .failed")).to_have_text("8 refused")
        await expect(page.locator(".plots path").nth(1)).to_have_attribute("d", re.compile("V1"))
        await expect(page.locator("#slowest")).to_be_empty()
        await page.screenshot(path=tmp_path / "refusals.png")


async def test_warning_of_a_frozen_gateway_outlasts_a_tap_and_gives_the_age(front, page):
    for n in range(9):
        await join_prefill(front, f"p{n}")
    await page.clock.install()
    await visit(page, front)
    await expect(page.locator(".tiles button")).to_have_count(9)
    async with page.expect_request("**/fleet"):
        await page.route("**/fleet", lambda _: None)
    await page.clock.fast_forward(4000)
    warning = re.compile(r"The gateway does not answer. What is shown is \d s old.")
    await expect(page.locator("#summary")).to_have_text(warning)
    await page.get_by_title("p3:").click()
    assert warning.fullmatch(await page.locator("#summary").inner_text())
    assert await page.locator("main.stale .card").count() == 1


async def test_wrong_key_is_called_so_and_a_refresh_keeps_the_right_one_and_the_selection(
    start_front, page
):
    front = await start_front(public=Network(("key",)))
    front.http.headers["x-api-key"] = "key"
    await front.add_worker("d")
    first = (await front.http.post(PATH, json={})).headers["x-kvrelay-request-id"]
    await visit(page, front)
    for key, said in ("ключ", "That API key is wrong."), ("key", "The model is healthy."):
        await page.get_by_label("API key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.locator("#summary")).to_have_text(said)
    await page.reload()
    for number, (selector, text) in enumerate([(".card b", "d"), ("#requests code", first)]):
        select = "node => getSelection().selectAllChildren(node)"
        await page.locator(selector, has_text=text).first.evaluate(select)
        for _ in range(31 * number):  # They would push its row out.
            await front.http.post(PATH, json={})
        await join_prefill(front, f"p{number}")
        await expect(page.locator(".card", has_text=f"p{number}")).to_be_visible()
        assert await page.evaluate("getSelection().toString()") == text
    await front.gateway_stack.aclose()
    await expect(page.locator("#summary")).to_contain_text("The gateway does not answer.")


async def test_docs_take_the_key_and_call_only_the_gateway_under_its_root_path(
    start_front, page, tmp_path
):
    front = await start_front(public=Network(("key",)))
    await front.add_worker("d", app=Documented(), described={"http": {"root_path": "/llm"}})
    root = f"http://{front.gateway.http_address}/llm"
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await visit(page, front, "/llm/docs/")
    await page.get_by_role("button", name="Authorize", exact=True).click()
    await page.locator(".auth-container input").fill("key")
    await page.get_by_label("Apply credentials").click()
    await page.locator(".close-modal").click()
    await page.locator(f'[data-path="{PATH}"]').click()
    await page.get_by_role("button", name="Try it out").click()
    await page.get_by_role("button", name="Execute").click()
    await expect(page.locator(".live-responses-table")).to_contain_text("served")
    await page.screenshot(path=tmp_path / "docs.png", full_page=True)
    assert root + PATH in urls and all(url.startswith((root, "data:")) for url in urls)
    await visit(page, front, "/llm")
    await expect(page.locator("#summary")).to_have_text("The gateway wants its API key.")
