"""Makes and removes a rank's links. Two ranks have one between them, whichever of them pulls.

The library keeps one HCCL link for a pair, and a second attempt from either side destroys the
first. So only the rank that holds the dialing end of their presence connection links. With HIXL,
each rank that pulls has a link of its own, and both last as long as that one connection.
"""

import socket
import threading
import time
import weakref

from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.v1.datadist_pb2 import Hello
from kvrelay_worker.transports.base import TransportSilent
from kvrelay_worker.transports.datadist import presence
from kvrelay_worker.transports.datadist.library import LINK_TIMEOUT_MS, Library
from kvrelay_worker.transports.datadist.presence import Presence
from kvrelay_worker.transports.datadist.statuses import NO_ANSWER, SUCCESS

_REDIAL_S = 0.02


class Partner:
    """Another rank. Hold `lock` to link, to pull or to unlink, so that none of these overlap."""

    def __init__(self, library: Library, cluster_id: int, network: Network) -> None:
        self.lock = threading.Lock()
        self._library = library
        self._cluster_id = cluster_id
        self._network = network
        # Guards the choice of a connection, which the other rank's call may make at any time.
        self._choosing = threading.Lock()
        self._presence: Presence | None = None
        self._is_dialing = False
        self._is_linked = False

    def link(self, address: Address, presence_port: int) -> str:
        """Makes sure that there is a link, and returns the status. Raises PullError."""
        for timeout_ms in LINK_TIMEOUT_MS, 3 * LINK_TIMEOUT_MS:
            met = self._meet(Address(address.host, presence_port))
            if self._is_linked:
                return SUCCESS
            if met.has_dialed or not self._library.shares_links:
                status = self._library.link(self._cluster_id, address, timeout_ms)
            elif not met.has_news.wait(2 * timeout_ms / 1000):
                status = "LLM_TIMEOUT"
            else:
                status = "LLM_NOT_YET_LINK" if met.has_ended.is_set() else SUCCESS
            if status == SUCCESS:
                self._is_linked = True
                met.say_linked()
                break
            if status == NO_ANSWER:
                self._hang_up()  # The library's side is unlinked once the handshake ends.
            else:
                self.unlink()
            if status not in ("LLM_TIMEOUT", "LLM_ALREADY_LINK", "LLM_NOT_YET_LINK"):
                break
        return status

    def unlink(self) -> str:
        """Removes the link on both sides. Only success says that this side's pulls have stopped."""
        if not self._presence:
            return SUCCESS
        status = self._library.unlink(self._cluster_id)
        self._hang_up()
        return status

    def admit(self, accepted: Presence) -> bool:
        """If both ranks dial at once, the one with the larger cluster id keeps its call."""
        with self._choosing:
            keeps_own = self._is_dialing and self._library.cluster_id > self._cluster_id
            if self._presence or keeps_own:
                return False
            self._presence = accepted
            self._is_dialing = False
            return True

    def watch(self, watched: Presence) -> None:
        """Unlinks when the other rank hangs up or dies, since the library would never notice."""
        watched.listen()
        with self.lock:
            if self._presence is watched:
                self.unlink()

    def _meet(self, address: Address) -> Presence:
        """The live connection with the other rank, which this one dials if there is none."""
        deadline = time.monotonic() + presence.TIMEOUT_S
        while time.monotonic() < deadline:
            if self._presence and self._presence.has_ended.is_set():
                self.unlink()
            with self._choosing:
                if self._presence:
                    return self._presence
                self._is_dialing = True
            if not self._dial(address):
                time.sleep(_REDIAL_S)
        raise TransportSilent(f"{address} has not let go of its last link to this rank")

    def _dial(self, address: Address) -> bool:
        dialed = None
        try:
            dialed = presence.dial(address, _hello(self._library), self._cluster_id, self._network)
        finally:
            with self._choosing:
                is_chosen = self._is_dialing
                self._is_dialing = False
                if is_chosen:
                    self._presence = dialed
        if dialed and is_chosen:
            threading.Thread(
                target=self._watch_dialed, args=[dialed], name="kvrelay-presence", daemon=True
            ).start()
        elif dialed:
            dialed.close()
        return dialed is not None

    def _watch_dialed(self, dialed: Presence) -> None:
        self.watch(dialed)
        dialed.close()

    def _hang_up(self) -> None:
        assert self._presence
        ended = self._presence
        self._is_linked = False
        self._presence = None
        ended.hang_up()


class Partners:
    """Keeps each partner while a link or a presence connection refers to it."""

    def __init__(self, library: Library, network: Network) -> None:
        self._library = library
        self._network = network
        self._lock = threading.Lock()
        self._by_id = weakref.WeakValueDictionary[int, Partner]()

    def get(self, cluster_id: int) -> Partner:
        with self._lock:
            new = Partner(self._library, cluster_id, self._network)
            return self._by_id.setdefault(cluster_id, new)

    def serve(self, accepted: socket.socket) -> None:
        """Answers a call at the presence port, and returns when its link is gone."""
        partners = []

        def admit(cluster_id: int, connection: Presence) -> bool:
            partners.append(self.get(cluster_id))
            return partners[0].admit(connection)

        if admitted := presence.answer(accepted, _hello(self._library), self._network, admit):
            partners[0].watch(admitted)

    def close(self) -> None:
        with self._lock:
            partners = list(self._by_id.values())
        for partner in partners:
            with partner.lock:
                partner.unlink()


def _hello(library: Library) -> Hello:
    return Hello(cluster_id=library.cluster_id, npu=library.npu)
