"""Compares what a pull wrote with what its source holds, whichever transport moved it."""

import secrets

from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import ChecksumMismatch
from kvrelay_worker.transports.reads import ReadLink


class Checker(ReadLink):
    def verify(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """Compares the pulled blocks' checksum with the source's. Raises PullError."""
        if self._settings.verify == "off" or not plan.num_blocks:
            return
        check = Check(full=self._settings.verify == "full", phase=secrets.randbits(32))
        place, ours = (plan.destination, plan.destination_heads, plan.part_tokens), []

        def check_ours() -> None:
            ours.append(checksum(self._cache, *place, check))

        with self._read(handoff_id, secret, plan, check, meanwhile=check_ours) as (_, response):
            theirs = response.checksum
        if theirs != ours[-1]:
            raise ChecksumMismatch(f"the blocks differ from those at {self._peer}")
