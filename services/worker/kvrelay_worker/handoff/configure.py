"""Turns what a user gave vLLM into ConnectorSettings."""

import secrets
from collections.abc import Mapping
from typing import Any, get_origin

import msgspec

from kvrelay.errors import SetupError
from kvrelay.fleet.roles import prefills, role_name
from kvrelay.net.addresses import LOOPBACK, host_to_advertise, parse_addresses, read_host
from kvrelay.v1.fleet_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL, Role
from kvrelay_worker.ascend import old_connectors
from kvrelay_worker.settings import GOAL_SETTINGS, ConnectorSettings

_INTERNAL = {"control_dir", "hosts_registry", "owns_handoffs", "engine_index", *GOAL_SETTINGS}
SETTING_TYPES = {
    field.name: field.type
    for field in msgspec.structs.fields(ConnectorSettings)
    if field.name not in _INTERNAL
}
ROLES_BY_KV_ROLE = {"kv_producer": ROLE_PREFILL, "kv_consumer": ROLE_DECODE, "kv_both": ROLE_BOTH}


def read_settings(
    connector_name: str,
    role: Role.ValueType,
    kv_port: int,
    extra: Mapping[str, Any],
    environment: Mapping[str, str],
) -> tuple[ConnectorSettings, list[str]]:
    """The connector's settings, and notes for the log so that none is dropped in silence.

    The extra config wins over KVRELAY_ variables, and those over an old connector's settings.
    """
    if "control_dir" in extra:  # `kvrelay worker` has settled everything.
        return msgspec.convert(extra, ConnectorSettings), []
    values: dict[str, Any] = {}
    notes = []
    known = set(SETTING_TYPES)
    if connector_name in old_connectors.ASCEND_NAMES:
        if role == ROLE_BOTH:  # Their settings name each role's devices and ports.
            raise SetupError(f"{connector_name} has no kv_role kv_both; name KVRelayConnector")
        known |= old_connectors.OLD_KEYS
        notes.append(f"{connector_name} is served by kvrelay's KVRelayConnector")
        old, unneeded = old_connectors.translate(role_name(role), extra, environment)
        for name, (source, value) in old.items():
            if name == "pull_timeout_ms":
                name = "pull_timeout_seconds"
                value = convert_setting(name, source, value) / 1000
            values[name] = convert_setting(name, source, value)
            notes.append(f"{source} is taken as the setting {name}")
        notes += unneeded
    for name in SETTING_TYPES:
        variable = f"KVRELAY_{name.upper()}"
        if value := environment.get(variable):
            values[name] = convert_setting(name, variable, value)
        if name in extra:
            values[name] = convert_setting(name, name, extra[name])
    if "cluster_token" in extra:
        raise SetupError("vLLM logs its settings, so put cluster_token in KVRELAY_CLUSTER_TOKEN")
    notes += [f"{key} is not a setting of kvrelay, and is ignored" for key in extra.keys() - known]
    return _with_defaults(values, role, kv_port), notes


def convert_setting(name: str, source: str, value: Any) -> Any:
    """Converts a value to its setting's type. An error names `source`: a key, variable or flag."""
    kind = SETTING_TYPES[name]
    if name in ("host", "advertise_host") and isinstance(value, str):
        value = read_host(value)
    if get_origin(kind) is tuple and isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{source} cannot be {value!r}: {error}") from None


def _with_defaults(values: dict[str, Any], role: Role.ValueType, kv_port: int) -> ConnectorSettings:
    try:
        replicas = parse_addresses(values.get("registry") or f"{LOOPBACK}:{kv_port}")
    except ValueError as error:
        raise SetupError(f"registry: {error}") from None
    settled: dict[str, Any] = {
        "registry": ",".join(map(str, replicas)),
        "hosts_registry": prefills(role) and not values.get("registry"),
        "owns_handoffs": prefills(role),
        "worker_id": values.get("worker_id") or new_worker_id(role_name(role)),
        "advertise_host": values.get("advertise_host")
        or host_to_advertise(values.get("host", LOOPBACK), replicas[0]),
    }
    return ConnectorSettings(**values | settled)


def new_worker_id(role: str) -> str:
    return f"{role}-{secrets.token_hex(3)}"
