"""Short forms of `make chaos`."""

import pytest

from tests.chaos import faults
from tests.chaos.run import run


def assert_unnoticed(report):
    assert (report.problems, report.pinned_blocks, report.leaked_words) == ([], 0, [])
    assert report.counters["pulls"] > report.answers["right"] / 2


@pytest.mark.slow
def test_no_client_notices_a_lost_process(tmp_path, random_llama, _starting_plain_llama):
    dealt = [
        (faults.wipe, "redis"),
        (faults.kill, "registry-2"),
        (faults.flip_bits, "prefill-1"),
        (faults.cancel, "clients"),
        (faults.freeze_engine, "decode-1"),
        (faults.kill, "prefill-2"),
        (faults.kill, "decode-2"),
    ]
    report = run(tmp_path, random_llama, _starting_plain_llama, dealt, 100, num_cases=20)
    assert_unnoticed(report)
    found = report.counters["checksum_mismatch"] + report.counters["loan checksum_mismatch"]
    assert found == faults.NUM_FLIPS


@pytest.mark.slow
def test_rolling_restart_of_every_service_fails_no_request(
    tmp_path, random_llama, _starting_plain_llama
):
    kinds = "registry", "gateway", "prefill", "decode"
    dealt = [(faults.drain_and_restart, f"{kind}-{n}") for kind in kinds for n in (1, 2)]
    assert_unnoticed(run(tmp_path, random_llama, _starting_plain_llama, dealt, 100, num_cases=20))


@pytest.mark.slow
def test_no_client_notices_changes_of_role(tmp_path, random_llama, _starting_plain_llama):
    dealt = [
        (faults.change_role_and_back, "prefill-1"),
        (faults.change_role_and_back, "decode-2"),
        (faults.damage_moves, "decode-1"),
        (faults.kill_in_mid_move, "decode-1"),
    ]
    report = run(tmp_path, random_llama, _starting_plain_llama, dealt, 100, num_cases=20)
    assert_unnoticed(report)
    assert report.counters["moved"] and report.counters["borrowed_blocks"]
