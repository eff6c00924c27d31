import pytest

from kvrelay.v1.worker_pb2 import PrefillPeer
from kvrelay_worker.frontend.peers.peer_health import PeerError, PeerHealth

PEER = PrefillPeer(id="p", incarnation="1")


class Clocked:
    def __init__(self):
        self.now = 0
        self.health = PeerHealth(lambda: self.now)

    def fail(self, times, reason="pull_failed"):
        for _ in range(times):
            with pytest.raises(PeerError), self.health.watching(PEER):
                raise PeerError(reason)
        return self.health.avoided()


def test_only_three_failures_in_a_row_count():
    peers = Clocked()
    assert peers.fail(2) == peers.fail(9, "prefill_overloaded") == {}
    with peers.health.watching(PEER):
        pass
    assert peers.fail(2) == {}
    assert peers.fail(1, "not_confirmed") == {"p": "not_confirmed"}
    assert not peers.health.avoids(PrefillPeer(id="p", incarnation="2"))


def test_peer_is_tried_again_after_a_pause_that_grows_to_a_minute():
    peers = Clocked()
    peers.fail(2)
    for pause_s in 5, 10, 20, 40, 60, 60:
        peers.fail(8)  # Those that were under way together count once.
        peers.now += pause_s - 0.5
        assert peers.health.avoids(PEER)
        peers.now += 0.5
        assert (peers.health.avoids(PEER), peers.health.avoided()) == (False, {})
