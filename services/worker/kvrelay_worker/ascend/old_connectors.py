"""Translates the settings of vllm-ascend's old connectors to kvrelay's. No I/O."""

from collections.abc import Mapping
from typing import Any

ASCEND_NAMES = ("AscendSimpleConnector", "AscendHcclConnector", "LLMDataDistCMgrConnector")

# Maps an old key or variable to kvrelay's setting, and to the role that it is for (None: any).
# If two old names give the same setting, the later in this table wins.
_HONOURED = {
    "PROMPT_DEVICE_ID": ("device_ids", "prefill"),
    "DECODE_DEVICE_ID": ("device_ids", "decode"),
    "prompt_device_ips": ("device_ips", "prefill"),
    "prefill_device_ips": ("device_ips", "prefill"),
    "decode_device_ips": ("device_ips", "decode"),
    "LLMDATADIST_COMM_PORT": ("data_port", "prefill"),
    "llmdatadist_comm_port": ("data_port", "prefill"),
    "LLMDATADIST_SYNC_CACHE_WAIT_TIME": ("pull_timeout_ms", None),
    "ASCEND_TRANSFER_TIMEOUT": ("pull_timeout_ms", None),
    "HCCN_PATH": ("hccn_tool", None),
    "DISAGGREGATED_PREFILL_RANK_TABLE_PATH": ("rank_table", None),
    "VLLM_ASCEND_LLMDD_RPC_IP": ("host", None),
    "VLLM_LLMDD_RPC_PORT": ("owner_port", "prefill"),
    "VLLM_ASCEND_LLMDD_RPC_PORT": ("owner_port", "prefill"),
}
_PROXY_KEYS = ("proxy_ip", "proxy_port", "http_port")
OLD_KEYS = frozenset({*_HONOURED, *_PROXY_KEYS})


def translate(
    role: str, extra: Mapping[str, Any], environment: Mapping[str, str]
) -> tuple[dict[str, tuple[str, Any]], list[str]]:
    """Returns {kvrelay's setting: (old name, value)}, and notes for the log on unused names."""
    settings = {}
    notes = []
    for old, (new, only_role) in _HONOURED.items():
        value = environment.get(old) if old.isupper() else extra.get(old)
        if value in (None, ""):
            continue
        if only_role in (None, role):
            settings[new] = (old, value)
        else:
            notes.append(f"{old} is not needed on a {role} worker: the registry tells it its peers")
    notes += [
        f"{key} is not needed: kvrelay sends no heartbeat to a proxy, so give the proxy fixed URLs"
        for key in _PROXY_KEYS
        if key in extra
    ]
    return settings, notes
