"""The rank table of vllm-ascend's old connectors, and the one-device table of llm_datadist."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import NpuDevice
from kvrelay_worker.ascend.text import checked_ip

_LISTS = ("prefill_device_list", "decode_device_list")
_SUPER_POD_KEYS = ("super_pod_id", "super_device_id")
_ENTRY_KEYS = {"server_id", "device_id", "device_ip", *_SUPER_POD_KEYS}


def parse_rank_table(text: str, source: str) -> list[NpuDevice]:
    """The table's NPUs, without roles (the registry has those) or cluster ids (new each start)."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key.strip().lower(), value) != value:
                raise SetupError(f"{source} gives {key} two values in one object")
        return fields

    try:
        table = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{source} is not JSON: {error}") from None
    if not isinstance(table, dict) or not all(isinstance(table.get(n), list) for n in _LISTS):
        raise SetupError(f"{source} must be an object with the lists {' and '.join(_LISTS)}")
    if str(table.get("status", "completed")).strip().lower() != "completed":
        raise SetupError(f"{source} has the status {table['status']!r}, not 'completed'")
    devices: dict[tuple[str, int], NpuDevice] = {}
    for name in _LISTS:
        for index, entry in enumerate(table[name]):
            device = _device(entry, f"{source}: {name}[{index}]")
            if devices.setdefault((device.server_id, device.device_id), device) != device:
                where = f"device {device.device_id} of {device.server_id}"
                raise SetupError(f"{source} describes {where} in two different ways")
    return list(devices.values())


def _device(entry: Any, where: str) -> NpuDevice:
    if not isinstance(entry, dict):
        raise SetupError(f"{where} is not an object")
    given = {
        k: str(v).strip() for k, v in entry.items() if k in _ENTRY_KEYS and v not in (None, "")
    }
    in_super_pod = any(key.startswith("super") and v not in (None, "") for key, v in entry.items())
    for key in "server_id", "device_id", "device_ip", *(_SUPER_POD_KEYS if in_super_pod else ()):
        if not given.get(key):
            raise SetupError(f"{where} has no {key}")
    numbers = {}
    for key in given.keys() & {"device_id", *_SUPER_POD_KEYS}:
        if not (given[key].isascii() and given[key].isdigit() and int(given[key][:20]) < 1 << 32):
            raise SetupError(f"{where}.{key} is {entry[key]!r}, which is not a whole number")
        numbers[key] = int(given[key])
    return NpuDevice(
        server_id=checked_ip(given["server_id"], f"{where}.server_id"),
        device_id=numbers["device_id"],
        device_ip=checked_ip(given["device_ip"], f"{where}.device_ip"),
        super_pod_id=str(numbers.get("super_pod_id", "")),
        super_device_id=str(numbers.get("super_device_id", "")),
    )


def format_rank_table(prefill: Sequence[NpuDevice], decode: Sequence[NpuDevice]) -> str:
    """The JSON of a rank table that lists these NPUs, for `kvrelay ranktable`."""
    cluster_ids = itertools.count(1)

    def entries(devices: Iterable[NpuDevice]) -> list[dict[str, str]]:
        return [
            {"server_id": device.server_id, "device_id": str(device.device_id)}
            | {"device_ip": device.device_ip}
            | {key: getattr(device, key) for key in _SUPER_POD_KEYS if getattr(device, key)}
            | {"cluster_id": str(next(cluster_ids))}
            for device in devices
        ]

    table = {
        "version": "1.2",
        "server_count": str(len({device.server_id for device in (*prefill, *decode)})),
        _LISTS[0]: entries(prefill),
        _LISTS[1]: entries(decode),
        "status": "completed",
    }
    return json.dumps(table, indent=4) + "\n"


def local_comm_res(device: NpuDevice) -> str:
    """The JSON that describes a rank's own NPU to llm_datadist, in the option of this name."""
    entry = {"device_id": str(device.device_id), "device_ip": device.device_ip}
    server = {"server_id": device.server_id}
    table: dict[str, Any] = {"version": "1.0", "status": "completed"}
    if device.super_pod_id:
        entry["super_device_id"] = device.super_device_id
        table["version"] = "1.2"
        table["super_pod_list"] = [{"super_pod_id": device.super_pod_id, "server_list": [server]}]
    return json.dumps(table | {"server_list": [{**server, "device": [entry]}]})
