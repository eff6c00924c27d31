import logging

import pytest

from kvrelay.telemetry import logs


@pytest.fixture
def access_log(caplog):
    caplog.set_level(logging.INFO, "kvrelay_gateway.access")

    def lines():
        records = (record for record in caplog.records if record.name == "kvrelay_gateway.access")
        texts = map(logs.Formatter(as_json=False).format, records)
        return [line for text in texts for line in text.splitlines()]

    return lines
