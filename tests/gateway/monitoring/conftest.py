import logging

import pytest

from kvrelay.telemetry import logs


@pytest.fixture
def access_log(caplog):
    caplog.set_level(logging.INFO, "kvrelay_gateway.access")
    return lambda: [
        logs.Formatter(as_json=False).format(record)
        for record in caplog.records
        if record.name == "kvrelay_gateway.access"
    ]
