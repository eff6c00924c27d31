"""Decides what becomes of the KV connectors that a user's vLLM flags name. No I/O.

kvrelay's connector takes the place of one that hands KV from prefill to decode. An offloading tier
or a shared cache runs beside it. Of any other, the user must say which it is.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kvrelay.errors import SetupError
from kvrelay_worker.ascend.old_connectors import ASCEND_NAMES

# The fields of a KVTransferConfig.
Connector = Mapping[str, Any]

_HANDOFF_CONNECTORS = {
    *("NixlConnector", "NixlPullConnector", "NixlPushConnector", "P2pNcclConnector"),
    *("MooncakeConnector", "MooncakeConnectorV1", "MooncakeHybridConnector"),
    *("MooncakeLayerwiseConnector", "MoRIIOConnector", "NeuronConnector", "KVRelayConnector"),
    *("MooncakeConnectorV2", "MooncakePullConnector", "MooncakePushConnector"),
    *("MooncakeD2RHConnectorV1", "SfaRemoteD2HConnector", "NeuronNixlConnector"),
    *ASCEND_NAMES,
}
_CACHES = {
    *("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector", "ExampleConnector"),
    *("FlexKVConnectorV1", "HF3FSKVConnector", "MooncakeStoreConnector", "UMBPStoreConnector"),
    *("HiSparseConnector", "AscendStoreConnector", "MooncakeConnectorStoreV1", "UCMConnector"),
    "PreemptOffloadConnector",
}
# The key in a connector's extra config by which a user says what it is.
_KIND_KEY = "kvrelay_treat_as"
# vllm-ascend's ranks read these from the outermost extra config, whatever the connector.
_KEPT_KEYS = "dspark_aux_hidden_state_layer_ids", "ascend_local_comm_res_path"


def combine(ours: Connector, theirs: list[Connector]) -> tuple[dict[str, Any], list[str]]:
    """The one connector that vLLM is given, and the names of those that it replaces.

    Raises SetupError.
    """
    leaves = [leaf for connector in theirs for leaf in _leaves(connector)]
    kept = [leaf for leaf in leaves if not _hands_off(leaf)]
    replaced = [leaf.get("kv_connector") or "a connector" for leaf in leaves if _hands_off(leaf)]
    outer = {key: v for c in theirs for key, v in _extra(c).items() if key in _KEPT_KEYS}
    if not kept:
        return {**ours, "kv_connector_extra_config": outer | _extra(ours)}, replaced
    # Only the first child with a hit loads, and a handoff must not lose to a shorter hit.
    children = [_as_child(connector) for connector in (ours, *kept)]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": ours["kv_role"],
        "kv_load_failure_policy": ours["kv_load_failure_policy"],
        "kv_connector_extra_config": outer | {"connectors": children},
    }, replaced


def tier_bytes(connectors: list[Connector]) -> int:
    """How much KV vLLM's offloading connectors among these keep in host memory."""
    leaves = (leaf for connector in connectors for leaf in _leaves(connector))
    return sum(int(float(_extra(leaf).get("cpu_bytes_to_use", 0))) for leaf in leaves)


def wants_checksums(connectors: list[Connector]) -> bool:
    """Whether any has vLLM's `enable_kv_checksum`, for which kvrelay's full check stands in."""
    every = (*connectors, *(leaf for connector in connectors for leaf in _leaves(connector)))
    return any(connector.get("enable_kv_checksum") for connector in every)


def offloading_connector(backend: str, size_gib: float, is_simple: bool) -> Connector:
    """The connector that --kv-offloading-size asks for. Left to vLLM, it would overwrite ours."""
    native = "SimpleCPUOffloadConnector" if is_simple else "OffloadingConnector"
    return {
        "kv_connector": native if backend == "native" else "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": round(size_gib * (1 << 30))},
    }


def _leaves(connector: Connector) -> Iterator[Connector]:
    if connector.get("kv_connector") in ("MultiConnector", "AscendMultiConnector"):
        for child in _extra(connector).get("connectors", ()):
            yield from _leaves(child)
    else:
        yield connector


def _hands_off(connector: Connector) -> bool:
    name = connector.get("kv_connector")
    if (kind := _extra(connector).get(_KIND_KEY)) is not None:
        if kind not in ("cache", "handoff"):
            raise SetupError(f'{_KIND_KEY} must be "cache" or "handoff", not {kind!r}')
        return bool(kind == "handoff")
    # LMCache is a cache under kv_both, and otherwise one end of a handoff.
    if name == "LMCacheConnectorV1":
        return connector.get("kv_role") != "kv_both"
    if name and name not in _HANDOFF_CONNECTORS | _CACHES:
        raise SetupError(
            f'kvrelay does not know {name}. In its kv_connector_extra_config, set "{_KIND_KEY}" to'
            ' "cache" to run it beside kvrelay\'s connector, or to "handoff" to replace it'
        )
    return name not in _CACHES


def _as_child(connector: Connector) -> dict[str, Any]:
    """Drops the engine id, since MultiConnector gives each child one and fails on a second."""
    return {name: value for name, value in connector.items() if name != "engine_id"}


def _extra(connector: Connector) -> dict[str, Any]:
    return dict(connector.get("kv_connector_extra_config") or {})
