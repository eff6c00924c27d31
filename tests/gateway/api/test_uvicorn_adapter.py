"""What the gateway relies on inside uvicorn. Run this before raising its version bound."""

import asyncio
from unittest.mock import Mock

import pytest
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay_gateway.api.uvicorn_adapter import Connection
from tests.support.front import PATH, Counting


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (HttpToolsProtocol, "connection_made"),
        (HttpToolsProtocol, "connection_lost"),
        (HttpToolsProtocol, "resume_writing"),
        (HttpToolsProtocol, "data_received"),
        (HttpToolsProtocol, "on_headers_complete"),
        (HttpToolsProtocol, "on_body"),
        (HttpToolsProtocol, "on_response_complete"),
        (uvicorn.Server, "capture_signals"),
        (uvicorn.Server, "main_loop"),
        (uvicorn.Server, "on_tick"),
    ],
)
def test_method_that_the_gateway_overrides_exists(owner, name):
    assert name in vars(owner)


async def test_fields_that_the_gateway_sets_or_reads_exist(front, monkeypatch):
    fields, init = [], Connection.__init__

    def spy(self, cycle, *others):
        fields.extend([*vars(cycle), *vars(cycle.flow)])
        init(self, cycle, *others)

    monkeypatch.setattr(Connection, "__init__", spy)
    await front.http.get("/health")
    used = {"chunked_encoding", "disconnected", "response_complete", "transport", "write_paused"}
    assert used | {"more_body"} <= set(fields)


async def test_chunks_of_a_stream_are_written_at_once(front, monkeypatch):
    written, write_at_once = [], Connection.write_at_once
    counting, client_has_headers = Counting("d"), asyncio.Event()

    def spy(self, part):
        written.append(write_at_once(self, part))
        return written[-1]

    async def app(scope, receive, send):
        async def paced(message):
            await send(message)
            await client_has_headers.wait()

        await counting(scope, receive, paced)

    monkeypatch.setattr(Connection, "write_at_once", spy)
    await front.add_worker("d", app=app)
    async with front.http.stream("POST", PATH, json={"prompt": ["5"], "stream": True}) as response:
        client_has_headers.set()
        assert (await response.aread()).count(b'"text"') == 5
    assert written == [True] * 5


async def test_whole_response_leaves_in_one_write(front, monkeypatch):
    writes, init = [], Connection.__init__

    def spy(self, cycle, *others):
        cycle.transport = Mock(wraps=cycle.transport)
        writes.append(cycle.transport)
        init(self, cycle, *others)

    monkeypatch.setattr(Connection, "__init__", spy)
    await front.add_worker("d", app=Counting("d"))
    assert (await front.http.post(PATH, json={"prompt": ["5"]})).text.endswith("[DONE]\n\n")
    assert writes[0].write.call_count + writes[0].writelines.call_count == 1


async def test_date_header_keeps_time(front):
    async def date():
        return (await front.http.get("/health")).headers["date"]

    first = await date()
    await asyncio.sleep(2.2)
    assert await date() != first


async def test_response_to_head_is_not_held_for_a_body(front):
    await front.add_worker("d")
    assert (await front.http.head("/v1/models", timeout=5)).status_code == 200
