"""The access log's batches."""

import json
import logging

import httpx

from kvrelay.telemetry import logs
from kvrelay_gateway.monitoring import access_log as module
from kvrelay_gateway.server import GatewaySettings, open_gateway
from tests.support.front import PATH, until


async def test_lines_that_wait_for_their_batch_are_written_when_the_gateway_stops(
    front, access_log, monkeypatch
):
    monkeypatch.setattr(module, "_PAUSE_S", 600)
    async with (
        open_gateway(GatewaySettings([front.registry_at])) as gateway,
        httpx.AsyncClient(base_url=f"http://{gateway.http_address}", trust_env=False) as http,
    ):
        responses = [await http.post(PATH, json={}) for _ in range(3)]
        await until(access_log)
        assert len(access_log()) == 1
    ids = [f"request_id={response.headers['x-kvrelay-request-id']}" for response in responses]
    assert [line.split()[4] for line in access_log()] == ids


def test_each_line_of_a_batch_has_its_own_time_and_fields():
    lines = [(86399.5, "/a", {"status": 200, "error": ""}), (86400.0625, "/b", {"error": "x y"})]
    record = logging.makeLogRecord({"name": "access", "levelname": "INFO", "lines": lines})
    assert logs.Formatter(as_json=False).format(record).splitlines() == [
        "1970-01-01T23:59:59.500+00:00 INFO access: /a status=200",
        '1970-01-02T00:00:00.062+00:00 INFO access: /b error="x y"',
    ]
    known = {"level": "INFO", "logger": "access"}
    assert list(map(json.loads, logs.Formatter(as_json=True).format(record).splitlines())) == [
        {"time": "1970-01-01T23:59:59.500+00:00", **known, "message": "/a", "status": 200},
        {"time": "1970-01-02T00:00:00.062+00:00", **known, "message": "/b", "error": "x y"},
    ]
