"""The check of a pull's bytes, between any two caches that pair."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

from kvrelay.v1.fleet_pb2 import COVERAGE_FULL
from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.share import WHOLE, Share, Stretch
from kvrelay_worker.transports import TRANSPORTS, Transports
from kvrelay_worker.transports.base import ChecksumMismatch, RankSettings
from kvrelay_worker.transports.checker import wanted_coverage
from kvrelay_worker.transports.grants import Grant, Grants
from tests.support.caches import ORDERS, ArrayCache

CHECKS = [Check(phase=0), Check(phase=987_654_321), Check(full=True)]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("content", [3, 64])
def test_some_heads_of_a_wide_rank_match_a_narrow_one_until_any_page_differs(order, content):
    shape = {"tokens": 32, "content": content}
    wide, narrow = (
        ArrayCache(6, order, 1, heads=6, **shape),
        ArrayCache(4, order, 2, heads=3, **shape),
    )
    narrow.kv[:, [3, 0]] = wide.kv[:, [1, 5], 3:]

    def agree(check):
        theirs = checksum(wide.cache, ((1, 5),), Share(stretch=Stretch(1, 2, 2)), check)
        return theirs == checksum(narrow.cache, ((3, 0),), WHOLE, check)

    assert all(map(agree, CHECKS))
    for layer, block in np.ndindex(3, 2):
        narrow.kv[layer, block * 3] ^= 1
        assert not any(map(agree, CHECKS))
        narrow.kv[layer, block * 3] ^= 1


def test_blocks_of_unequal_size_match_by_their_parts():
    large, small = ArrayCache(2, seed=1, tokens=8), ArrayCache(4, seed=2, tokens=4)
    small.kv[:, 3], small.kv[:, 1] = large.kv[:, 1, :, :4], large.kv[:, 1, :, 4:]
    for check in CHECKS:
        theirs = checksum(large.cache, ((2, 3),), Share(part_tokens=(4,)), check)
        assert checksum(small.cache, ((3, 1),), Share(part_tokens=(4,)), check) == theirs
        assert checksum(small.cache, ((1, 3),), Share(part_tokens=(4,)), check) != theirs


def test_sample_sees_any_64_kib_that_are_wrong_and_full_sees_one_bit():
    cache = ArrayCache(2, layers=1, heads=1, tokens=1, content=1 << 17)
    page = cache.kv[0, 1, 0, 0]

    def checksums():
        return [checksum(cache.cache, ((1,),), WHOLE, check) for check in CHECKS]

    right = checksums()
    for start in range(0, len(page) - 16_384, 3999):
        page[start : start + 16_384] ^= 1
        assert all(a != b for a, b in zip(checksums(), right, strict=True))
        page[start : start + 16_384] ^= 1
    page[12_344] ^= 1
    assert [a == b for a, b in zip(checksums(), right, strict=True)] == [True, True, False]


def is_noticed(damage, transport, of_source, of_reader):
    source, destination = (ArrayCache(3, seed=n, content=4096) for n in (1, 2))
    grants = Grants()
    grants.grant(Grant("h", b"secret", ((1, 2),)))
    theirs, ours = RankSettings(verify=of_source), RankSettings(verify=of_reader)
    with (
        contextlib.closing(Transports([transport], theirs, source.cache, grants)) as server,
        contextlib.closing(Transports([transport], ours, destination.cache, None)) as client,
        contextlib.closing(client.checker(server.registrations[transport].endpoint)) as checker,
        mock.patch("secrets.randbits", return_value=0),
    ):
        destination.kv[:, [2, 0]] = source.kv[:, [1, 2]]
        checker.verify("h", b"secret", Plan(((1, 2),), ((2, 0),)))
        destination.kv[(1, 0) if damage == "page" else (1, 0, 1, 2, 77)] ^= 1
        try:
            checker.verify("h", b"secret", Plan(((1, 2),), ((2, 0),)))
        except ChecksumMismatch:
            return True
        return False


@pytest.mark.parametrize(
    ("one", "other", "noticed"),
    [
        ("off", "off", []),
        ("off", "sample", ["page"]),
        ("off", "auto", ["page"]),
        ("off", "full", ["page", "bit"]),
        ("auto", "full", ["page", "bit"]),
    ],
)
def test_stricter_of_the_two_ranks_decides_what_is_checked(one, other, noticed):
    for sides in (one, other), (other, one):
        assert [d for d in ("page", "bit") if is_noticed(d, "local", *sides)] == noticed


@pytest.mark.parametrize("transport", sorted({*TRANSPORTS, "nixl:LIBFABRIC"} - {"local"}))
@pytest.mark.parametrize("device", [None, mock.Mock()], ids=["host memory", "device memory"])
def test_by_default_every_byte_that_can_leave_the_machine_is_checked(transport, device):
    cache = dataclasses.replace(ArrayCache(1).cache, device=device)
    has_own_tag = transport == "tcp" and not device
    coverage = wanted_coverage(RankSettings().verify, transport, cache)
    assert (coverage == COVERAGE_FULL) != has_own_tag
