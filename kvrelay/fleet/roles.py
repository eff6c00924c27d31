"""A worker's role: the kind of work that gateways send to it."""

from kvrelay.v1.fleet_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL, Role

_NAMES = {ROLE_PREFILL: "prefill", ROLE_DECODE: "decode", ROLE_BOTH: "both"}
ROLES_BY_NAME = {name: role for role, name in _NAMES.items()}


def role_name(role: Role.ValueType) -> str:
    return _NAMES.get(role, "unknown")


def prefills(role: Role.ValueType) -> bool:
    return role in (ROLE_PREFILL, ROLE_BOTH)


def decodes(role: Role.ValueType) -> bool:
    return role in (ROLE_DECODE, ROLE_BOTH)
