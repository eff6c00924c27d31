import itertools
from unittest.mock import Mock

import pytest

from kvrelay_worker.handoff.owner import Owner, Pin, Progress, State
from kvrelay_worker.rank.orders import Revocation

BLOCKS = ((4, 5, 6),)
LEASE_S = 30


class Table:
    def __init__(self):
        self.now = 0
        self.listener = Mock()
        self.owner = Owner(LEASE_S, lambda: self.now, self.listener, max_blocks=5)
        self.owner.expect(Pin("r", "h", b"digest", 10, parent_id="parent"))

    def pin(self):
        self.held = self.owner.finish("r", BLOCKS)
        return self

    def release_pulled(self):
        self.owner.release(self.held.handoff_id, self.held.secret, was_pulled=True)

    def pulled(self):
        self.owner.pulled(self.held.handoff_id)

    def renew(self):
        return self.owner.renew(self.held.handoff_id, self.held.secret)

    def release(self):
        self.owner.release(self.held.handoff_id, self.held.secret)

    def cancel(self):
        self.owner.cancel("h")

    def wait(self, seconds=LEASE_S):
        self.now += seconds
        self.owner.expire()


ENDINGS = {
    Table.pulled: State.PULLED,
    Table.release_pulled: State.PULLED,
    Table.release: State.RELEASED,
    Table.cancel: State.RELEASED,
    Table.wait: State.EXPIRED,
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ENDINGS, ENDINGS)))
def test_first_ending_unpins_once_and_nothing_is_granted_after_it(first, second):
    table = Table().pin()
    first(table)
    second(table)
    assert table.held.state is ENDINGS[first]
    table.owner.grant("r", BLOCKS)
    assert not table.renew()
    assert table.owner.take_orders() == [Revocation(table.held.handoff_id, "r")]
    table.listener.unpinned.assert_called_once_with(table.held)
    assert table.owner.pinned_blocks() == 3
    table.owner.freed("r")
    assert table.owner.pinned_blocks() == 0
    table.pulled()
    assert table.owner.take_orders() == []


def test_renewal_extends_the_pin_by_one_lease():
    table = Table().pin()
    table.wait(LEASE_S - 1)
    assert table.renew()
    table.wait(LEASE_S - 1)
    assert table.held.state is State.PINNED
    table.wait(1)
    assert table.held.state is State.EXPIRED


def test_lease_starts_at_the_pin_however_long_prefill_takes():
    table = Table()
    table.wait(10 * LEASE_S)
    table.pin().wait(LEASE_S - 1)
    assert table.held.state is State.PINNED


def test_wrong_secret_changes_nothing():
    table = Table().pin()
    table.owner.release(table.held.handoff_id, b"guess", was_pulled=True)
    assert not table.owner.renew(table.held.handoff_id, b"guess")
    table.owner.release(table.held.handoff_id, b"guess")
    assert table.held.state is State.PINNED


@pytest.mark.parametrize("released_first", [True, False], ids=["cancelled", "aborted"])
def test_request_that_ends_early_pins_nothing_and_loses_its_grant(released_first):
    table = Table()
    table.owner.grant("r", BLOCKS)
    (grant,) = table.owner.take_orders()
    if released_first:
        table.cancel()
    assert table.owner.finish("r", BLOCKS if released_first else None) is None
    assert table.owner.take_orders() == [Revocation(grant.handoff_id, None)]
    assert table.owner.pinned_blocks() == 0
    table.listener.pinned.assert_not_called()


@pytest.mark.parametrize("arrives_late", [False, True])
def test_of_siblings_only_the_last_to_finish_stays_pinned(arrives_late):
    table = Table()
    sibling = Pin("sibling", "h2", b"digest", 10, parent_id="parent")
    steps = [lambda: table.owner.expect(sibling), table.pin]
    for step in reversed(steps) if arrives_late else steps:
        step()
    last = table.owner.finish("sibling", BLOCKS)
    assert (table.held.state, last.state) == (State.RELEASED, State.PINNED)


def test_ordinary_request_pins_nothing():
    assert Table().owner.finish("another", BLOCKS) is None


def test_pins_stop_at_the_cap_which_counts_a_shared_block_once():
    table = Table().pin()

    def pin(request_id, *blocks):
        table.owner.expect(Pin(request_id, request_id, b"digest", 10))
        return table.owner.finish(request_id, (blocks,))

    assert pin("shares two", 4, 5, 7, 8)
    assert not pin("one too many", 4, 9)
    table.wait()
    for request_id in "r", "shares two":
        table.owner.freed(request_id)
    assert pin("alone and over the cap", *range(1, 9))


def pulled_ahead():
    table = Table()
    table.held = Pin("long", "h2", b"digest", 10, computed=((),))
    table.owner.expect(table.held)
    table.owner.advance("long", ((4,),))
    table.progress = lambda: table.owner.progress("h2", table.held.secret)
    return table


def test_progress_names_the_computed_blocks_and_then_the_pin_with_its_token():
    table = pulled_ahead()
    assert table.progress() == Progress(((4,),))
    assert table.owner.progress("h2", b"guess") is None
    table.pulled()  # It is not pinned yet, so this changes nothing.
    table.owner.finish("long", BLOCKS, next_token=7)
    assert table.progress() == Progress(BLOCKS, is_pinned=True, next_token=7)
    assert table.listener.progressed.call_count == 2
    table.pulled()
    assert table.progress() is None


def test_after_a_preemption_the_pin_vouches_for_nothing_that_was_pulled_ahead():
    table = pulled_ahead()
    table.owner.preempted("long")
    assert table.owner.take_orders() == [Revocation("h2", None)]
    table.owner.advance("long", ((4, 5),))  # A receipt for a step before the preemption.
    assert table.progress() is None
    assert table.owner.finish("long", BLOCKS)
    assert table.progress() is None
    assert table.held.state is State.PINNED


def test_no_renewal_keeps_a_pin_for_ever():
    table = Table().pin()
    while table.renew():
        table.wait(LEASE_S / 4)
        assert table.now <= 300
    assert (table.now, table.held.state) == (300, State.EXPIRED)
