"""What `kvrelay balance` makes of readings of a fleet."""

import pytest

from kvrelay.cli.balance import explain
from kvrelay.fleet.balancer import Balancer
from kvrelay.fleet.demand import Reading


def reading(at_s, roles, prefill_busy=0.5, batch=10, backlog_rate=0, fixed=()):
    """`roles` has a letter for each worker. All of one role have worked alike since time 0.

    A busy prefill worker computes 1,000 tokens a second. A decode step takes 50 ms, and each
    sequence fills a hundredth of the cache.
    """
    busy_s, steps, workers = at_s * prefill_busy, at_s * 20, []
    prefills = {"steps": busy_s, "busy_s": busy_s, "tokens": busy_s * 1000}
    decodes = {"steps": steps, "busy_s": at_s, "tokens": steps * batch}
    for n, letter in enumerate(roles):
        is_prefill = letter == "p"
        work = prefills if is_prefill else decodes
        worker = {"id": f"w{n}", "incarnation": n, "role": "prefill" if is_prefill else "decode"}
        worker |= {"work": work | {"sequence_steps": work["steps"] * (is_prefill or batch)}}
        worker |= {"queued_tokens": at_s * backlog_rate * is_prefill, "waiting_sequences": 0}
        worker |= {"total_blocks": 100, "free_blocks": 100 - batch, "max_sequences": 128}
        workers.append(worker | {"role_refusal": "it is attached" if n in fixed else None})
    return Reading(at_s, workers)


def balancer_after(roles, max_gap_s=None, **load):
    balancer = Balancer(10, max_gap_s)
    for at_s in range(11):
        assert balancer.demand() is None
        balancer.add(reading(at_s, roles, **load))
    return balancer


def test_it_shows_its_arithmetic():
    balancer = balancer_after("ppdd", 0.1, prefill_busy=1, backlog_rate=50, batch=9)
    assert explain("m", balancer).split("\n  ") == [
        "m has 2 prefill and 2 decode workers.",
        "Prefill: 2,100 prompt tokens/s / 1,000 that a busy worker computes / 0.7 for bursts"
        " = 3.00 workers.",
        "Decode: 18.0 sequences / 18.0 that a worker holds = 1.00 workers.",
        "  It holds 18.0 by the gap between tokens, 90.0 by its KV cache, 128.0 by --max-num-seqs.",
        "The load wants 3 prefill and 1 decode workers. The tighter pool would be 100% full.",
    ]


@pytest.mark.parametrize(
    ("roles", "load", "changes"),
    [
        ("ppdd", {"prefill_busy": 1}, [("w2", "prefill")]),
        ("ppdd", {"prefill_busy": 1, "fixed": [2]}, [("w3", "prefill")]),
        ("ppdd", {"prefill_busy": 0.1, "batch": 90}, [("w0", "decode")]),
        ("ppdd", {"prefill_busy": 0.4, "batch": 1}, []),
        ("ppdd", {"prefill_busy": 0.7, "batch": 43}, []),
        ("pd", {"prefill_busy": 1, "backlog_rate": 9000}, []),
    ],
    ids=["prefill", "fixed role", "decode", "light load", "small gain", "last decode worker"],
)
def test_roles_change_only_under_strain_and_for_a_clear_gain(roles, load, changes):
    assert balancer_after(roles, **load).changes() == changes


def test_change_that_another_copy_made_starts_the_measuring_again():
    balancer, load = balancer_after("ppdddd", prefill_busy=1), {"prefill_busy": 1}
    assert balancer.changes()
    for at_s in range(11, 21):
        balancer.add(reading(at_s, "pppddd", **load))
        assert balancer.changes() == []
    assert "changed while it measured" in explain("m", balancer)
    balancer.add(reading(21, "pppddd", **load))
    assert balancer.changes() == [("w3", "prefill")]
