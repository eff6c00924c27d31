"""The connector in a stock vLLM server or an offline `LLM`, with no kvrelay front end."""

import re
from contextlib import AsyncExitStack
from typing import Any

from kvrelay.discovery.membership import Membership
from kvrelay.fleet.roles import prefills
from kvrelay.net.addresses import Address
from kvrelay.v1.control_pb2 import KvRequest, PinRequest, PullRequest
from kvrelay.v1.fleet_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL, Handoff, Role
from kvrelay_worker.handoff.embedded_registry import embedded_registry
from kvrelay_worker.handoff.mode import Describe
from kvrelay_worker.handoff.owner import Owner
from kvrelay_worker.settings import ConnectorSettings
from kvrelay_worker.transfer_params import TransferParams, new_handoff_id


class StandaloneMode:
    """Speaks the `kv_transfer_params` that proxies know, and joins the fleet itself. See Mode."""

    # A proxy passes on only one handoff id for a whole batch, and offline there is none.
    is_looked_up = True
    # No front end would try another prefill worker, so the engine computes the prompt.
    fails_unclaimed = False

    def __init__(self, settings: ConnectorSettings, role: Role.ValueType) -> None:
        self._settings = settings
        self._role = role

    def read_request(self, params: Any, may_be_prefill: bool) -> KvRequest:
        """What a proxy's parameters ask for. Only an engine with both roles needs to be told."""
        fields = params if isinstance(params, dict) else {}
        role = self._role
        asks_for_pin = prefills(role) and fields.get("do_remote_decode")
        if asks_for_pin or (role == ROLE_PREFILL and may_be_prefill and not params):
            return KvRequest(prefill=PinRequest(handoff_id=new_handoff_id()))
        if role == ROLE_DECODE or (role == ROLE_BOTH and fields.get("do_remote_prefill")):
            return KvRequest(pull=_pull_request(fields.get("handoff_id"), fields.get("digest")))
        return KvRequest()

    def reply(self, handoff: Handoff) -> TransferParams:
        """A handoff as proxies expect it. The claimant never reads the `remote_` fields."""
        owner = Address.parse(handoff.owner_endpoint)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": handoff.owner.id,
            "remote_block_ids": [list(table.block_ids) for table in handoff.block_tables],
            "remote_host": owner.host,
            "remote_port": owner.port,
            "handoff_id": handoff.id,
            "digest": handoff.digest.hex(),
        }

    async def start(
        self, stack: AsyncExitStack, membership: Membership, owner: Owner, describe: Describe
    ) -> None:
        self._membership = membership
        self._describe = describe
        if self._settings.hosts_registry:
            address = Address.parse(self._settings.registry)
            await stack.enter_async_context(embedded_registry(address, self._settings.network()))

    async def run(self) -> None:
        await self._membership.keep(self._describe)


def _pull_request(handoff_id: Any, digest: Any) -> PullRequest:
    """A pull of the named handoff, or else of any that has the prompt's digest.

    A client may have written these values, so they can name a record but never an address.
    """
    if _is_hex(handoff_id, 32) and _is_hex(digest, 64):
        return PullRequest(handoff_id=handoff_id, digest=bytes.fromhex(digest))
    return PullRequest()


def _is_hex(value: object, length: int) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(f"[0-9a-f]{{{length}}}", value))
