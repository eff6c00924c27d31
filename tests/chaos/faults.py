"""Each fault is a function of the fleet, the load and its victim's name."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from harness.processes import eventually, for_each
from tests.chaos.fleet import MAX_REQUESTS, MAX_STEP_S, PEER_TIMEOUT_S

# Long enough for every deadline and lease to run out.
_OUTAGE_S = PEER_TIMEOUT_S + 2
NUM_FLIPS = 8


def kill(fleet, load, name):
    fleet.processes[name].kill()


def kill_and_restart(fleet, load, name):
    kill(fleet, load, name)
    fleet.start(name)


def kill_engine_and_restart(fleet, load, name):
    process = fleet.processes[name]
    for_each(process.descendants(), lambda child: child.kill())
    assert process.popen.wait(60) != 0
    fleet.start(name)


def drain_and_restart(fleet, load, name):
    if name in fleet.gateways:
        load.in_rotation = set(fleet.gateways) - {name}
        time.sleep(0.3)  # For requests that have chosen it to arrive.
    fleet.processes[name].popen.terminate()
    assert fleet.processes[name].popen.wait(60) == 0
    fleet.start(name)
    fleet.wait_until_whole()
    load.in_rotation = set(fleet.gateways)


def freeze(fleet, load, name):
    with (fleet.redis.process if name == "redis" else fleet.processes[name]).frozen():
        time.sleep(_OUTAGE_S)


def freeze_engine(fleet, load, name):
    with fleet.processes[name].frozen(only_children=True):
        time.sleep(_OUTAGE_S)


def hang_rank_and_restart(fleet, load, name):
    process = fleet.processes[name]
    process.rank().suspend()
    assert process.popen.wait(MAX_STEP_S + 90) != 0
    assert "the engine has hung" in process.log()
    fleet.start(name)


def freeze_in_mid_pull(fleet, load, name):
    """The source thaws, and sends the rest, after its reader has given up and reused the blocks."""
    meddler = fleet.meddlers[name][-1]
    with meddler.fault("hold"):
        assert meddler.holding.wait(120), f"nothing was pulled from {name}"
        freeze(fleet, load, name)


def overload(fleet, load, name):
    with load.burst(4 * MAX_REQUESTS):
        before = load.counts["refused"]
        eventually(lambda: load.counts["refused"] > before + MAX_REQUESTS, 120)


def two_at_once(fleet, load, faults):
    with ThreadPoolExecutor() as pool:
        for running in [pool.submit(fault, fleet, load, name) for fault, name in faults]:
            running.result()


def cut_links(fleet, load, name):
    for meddler in fleet.meddlers[name]:
        meddler.cut_all()


def partition(fleet, load, name):
    with contextlib.ExitStack() as stack:
        for meddler in fleet.meddlers[name]:
            stack.enter_context(meddler.partition())
        time.sleep(_OUTAGE_S)


def flip_bits(fleet, load, name):
    """One bit in each of several pulls."""
    meddler = fleet.meddlers[name][-1]
    for _ in range(NUM_FLIPS):
        with meddler.fault("damage"):
            assert meddler.damaged.wait(120), f"nothing was pulled from {name}"


def swap_roles(fleet, load, names):
    """Each then holds pins for the other, and needs the other's room."""
    prefill, decode = names.split(" and ")
    with fleet.slowed(prefill), fleet.slowed(decode):
        time.sleep(1)
        fleet.set_role(prefill, "decode")
        fleet.set_role(decode, "prefill")
    before = load.counts.total()
    eventually(lambda: load.counts.total() >= before + 16, 120)
    fleet.set_role(decode, "decode")
    fleet.set_role(prefill, "prefill")


def change_role_and_back(fleet, load, name):
    """A decode worker's requests move away with their KV."""
    own = name.partition("-")[0]
    with fleet.slowed(name):
        time.sleep(1)
        fleet.set_role(name, "decode" if own == "prefill" else "prefill")
    before = load.counts.total()
    eventually(lambda: load.counts.total() >= before + 16, 120)
    fleet.set_role(name, own)


def damage_moves(fleet, load, name):
    """What is pulled from a decode worker is a loan or a move."""
    meddler = fleet.meddlers[name][-1]
    with meddler.fault("damage"):
        change_role_and_back(fleet, load, name)
        assert meddler.damaged.wait(120), f"nothing was pulled from {name}"


def kill_in_mid_move(fleet, load, name):
    meddler = fleet.meddlers[name][-1]
    with fleet.slowed(name), meddler.fault("hold"), ThreadPoolExecutor() as pool:
        time.sleep(1)
        pool.submit(fleet.set_role, name, "prefill")  # It may lose the worker that it waits for.
        assert meddler.holding.wait(120), f"nothing was pulled from {name}"
        kill(fleet, load, name)
    fleet.start(name)


def wipe(fleet, load, name):
    fleet.redis.client.flushall()


def lose(fleet, load, name):
    fleet.redis.process.kill()
    time.sleep(_OUTAGE_S)
    fleet.redis.start()


def cancel(fleet, load, name):
    before, load.leaving = load.counts["cancelled"], True
    eventually(lambda: load.counts["cancelled"] >= before + 8, 60)
    load.leaving = False


# Services numbered 1 are never killed here, so that their memory can be followed.
DECK = [
    *(
        (fault, name)
        for fault in (kill_and_restart, kill_engine_and_restart, drain_and_restart)
        for name in ("prefill-2", "decode-2")
    ),
    *(
        (fault, name)
        for fault in (freeze, freeze_engine, cut_links, partition)
        for name in ("prefill-1", "decode-1")
    ),
    *((freeze, name) for name in ("prefill-2", "decode-2", "registry-1", "redis")),
    (cut_links, "decode-2"),
    (flip_bits, "prefill-1"),
    (swap_roles, "prefill-1 and decode-1"),
    (kill_and_restart, "registry-2"),
    (drain_and_restart, "registry-2"),
    (drain_and_restart, "gateway-2"),
    (wipe, "redis"),
    (lose, "redis"),
    (cancel, "clients"),
    (overload, "clients"),
    *((hang_rank_and_restart, name) for name in ("prefill-2", "decode-2")),
    (freeze_in_mid_pull, "prefill-1"),
    *((change_role_and_back, name) for name in ("prefill-1", "decode-1", "decode-2")),
    (damage_moves, "decode-1"),
    (kill_in_mid_move, "decode-1"),
    # Each pair leaves one decode worker that works.
    (two_at_once, ((freeze, "prefill-1"), (kill_and_restart, "decode-2"))),
    (two_at_once, ((kill_and_restart, "prefill-2"), (partition, "decode-1"))),
    (two_at_once, ((lose, "redis"), (freeze_engine, "decode-1"))),
    (two_at_once, ((freeze, "prefill-1"), (freeze, "prefill-2"))),
]


def describe(fault, name):
    if fault is two_at_once:
        return " and ".join(describe(*part) for part in name)
    return f"{fault.__name__} {name}"


def deal(draw, count):
    """Every fault of the deck, before any comes again."""
    return [fault for _ in range(0, count, len(DECK)) for fault in draw.sample(DECK, len(DECK))][
        :count
    ]
