"""Has a pull's source confirm it, and compares their bytes, whichever transport moved them.

A source answers only under the handoff's grant, and vLLM frees no block until that is revoked.
So an answer after a pull's last byte proves that the blocks held the handoff's KV throughout.
"""

import secrets

from kvrelay.v1.fleet_pb2 import (
    COVERAGE_FULL,
    COVERAGE_SAMPLE,
    COVERAGE_UNSPECIFIED,
    Coverage,
    DataEndpoint,
)
from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import (
    ChecksumMismatch,
    NotConfirmed,
    PeerSilent,
    PullError,
    RankSettings,
)
from kvrelay_worker.transports.reads import ReadLink

_BY_SETTING = {"full": COVERAGE_FULL, "sample": COVERAGE_SAMPLE, "off": COVERAGE_UNSPECIFIED}


def wanted_coverage(verify: str, transport: str, cache: Cache) -> Coverage.ValueType:
    """How much of a pull over that transport this rank wants compared, given --verify."""
    if verify != "auto":
        return _BY_SETTING[verify]
    if transport == "local":  # The kernel copies within this machine's memory.
        return COVERAGE_SAMPLE
    if transport == "tcp" and not cache.device:  # Its own tag has covered every byte.
        return COVERAGE_UNSPECIFIED
    return COVERAGE_FULL


class Checker(ReadLink):
    """Checks the pulls from one endpoint, as strictly as either of the two ranks wants."""

    def __init__(self, peer: DataEndpoint, cache: Cache, settings: RankSettings) -> None:
        super().__init__(DataEndpoint(address=peer.check_address), cache, settings)
        self._coverage = max(peer.coverage, wanted_coverage(settings.verify, peer.transport, cache))
        # Over `tcp`, the source has itself read each byte under the grant.
        self._needs_answer = bool(self._coverage) or peer.transport != "tcp"

    def verify(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """Call it after the pull's last byte. Raises PullError."""
        if not (self._needs_answer and self._size_bytes(plan)):
            return
        check = None
        if self._coverage:
            check = Check(full=self._coverage == COVERAGE_FULL, phase=secrets.randbits(32))
        ours = []

        def check_ours() -> None:
            if check is not None:
                ours.append(checksum(self._cache, plan.destination, plan.share, check))

        try:
            with self._read(handoff_id, secret, plan, check, meanwhile=check_ours) as read:
                theirs = read.response.checksum
        except PeerSilent:
            raise
        except PullError as error:
            raise NotConfirmed(f"it did not confirm the pull: {error}") from None
        if ours and theirs != ours[-1]:
            raise ChecksumMismatch(f"the blocks differ from those at {self._peer}")
