"""The message that gives a decode worker a request."""

import pytest

from kvrelay.v1.worker_pb2 import Start
from kvrelay_gateway.relay.start import UnsentStart
from kvrelay_gateway.routing.target import Request
from tests.gateway.routing.test_routing import fleet_of, member

LARGE = b"x" * 60_000


@pytest.mark.parametrize(
    ("parts", "journal"),
    [
        ({"body": LARGE}, b""),
        ({"query": LARGE}, b""),
        ({"headers": [(b"cookie", LARGE)]}, b""),
        ({"path": LARGE.decode()}, b""),
        ({}, LARGE),
    ],
    ids=["body", "query", "headers", "path", "journal"],
)
def test_every_large_part_counts_towards_the_size_of_a_batch(parts, journal):
    request = Request(**{"method": "POST", "path": "/", "headers": []} | parts)
    placement = fleet_of(member("d"), member("p")).choose("m")
    unsent, start = UnsentStart(request, placement, journal, 0, False), Start()
    unsent.write_to(start)
    assert unsent.size_bytes() == pytest.approx(start.ByteSize(), abs=200)
