"""Moves the settings of vLLM's HTTP server, among the flags of `kvrelay up`, to its gateway."""

import os
import ssl
from dataclasses import dataclass, fields, replace
from typing import Any

from kvrelay.cli import options
from kvrelay.default_model import DEFAULT_MODEL
from kvrelay.errors import SetupError
from kvrelay.net.addresses import read_host
from kvrelay.serving_api import server_flags, vllm_flags
from kvrelay.serving_api.vllm_flags import Values, one_value

_NAMES = (*server_flags.OF_GATEWAY, *server_flags.OF_BOTH)


@dataclass(frozen=True)
class GatewayFlags:
    """The gateway's settings, which either `up`'s flags or their vLLM counterparts can give."""

    host: str
    port: int
    api_key: str | None
    tls_cert: str | None
    tls_key: str | None
    tls_client_ca: str | None
    drain_seconds: int
    unlogged_paths: str | None


def sort_flags(
    model: str | None, flags: list[str], own: dict[str, Any]
) -> tuple[str, GatewayFlags, list[str]]:
    """Splits `up`'s arguments into the model, the gateway's settings and the workers' vLLM flags.

    `flags` are vLLM's, and `own` are `up`'s. The gateway's are removed from `own`.
    """
    gateway = GatewayFlags(**{field.name: own.pop(field.name) for field in fields(GatewayFlags)})
    # Those on the command line itself. `take_model` then adds those of a --config file.
    typed, _ = vllm_flags.take(flags, _NAMES)
    model, flags = vllm_flags.take_model(model, flags)
    refused, _ = vllm_flags.take(flags, server_flags.REFUSED)
    server_flags.refuse_unsupported(refused, os.environ)
    given, flags = vllm_flags.take(flags, _NAMES)
    if (key := os.environ.get(server_flags.KEY_VARIABLE)) is not None:
        given.setdefault("api-key", [key])
    for name, (theirs, value) in _as_own(given).items():
        if not options.is_given(name):
            gateway = replace(gateway, **{name: value})
        elif (theirs in typed or name == "api_key") and value != getattr(gateway, name):
            # `up`'s own flag overrides a --config file, but no key may be dropped in silence.
            ours = name.replace("_", "-")
            theirs += f" or {server_flags.KEY_VARIABLE}" * (name == "api_key")
            raise SetupError(f"--{ours} differs from vLLM's --{theirs}; give only one of them")
    return model or DEFAULT_MODEL, gateway, flags


def _as_own(given: Values) -> dict[str, tuple[str, Any]]:
    """For each field of GatewayFlags that vLLM's flags set: which of them does, and the value."""
    same = {"host": "host", "tls_cert": "ssl-certfile", "tls_key": "ssl-keyfile"}
    own: dict[str, tuple[str, Any]] = {
        ours: (theirs, one_value(given, theirs)) for ours, theirs in same.items() if theirs in given
    }
    if "host" in own:
        own["host"] = "host", read_host(own["host"][1])
    if "port" in given:
        port = one_value(given, "port")
        if not port.isdecimal() or int(port) > 65535:
            raise SetupError(f"vLLM's --port takes a number up to 65535, not {port!r}")
        own["port"] = "port", int(port)
    if "api-key" in given:
        if any("," in key for key in given["api-key"]):
            raise SetupError("an API key cannot have a comma, which the gateway puts between keys")
        own["api_key"] = "api-key", ",".join(given["api-key"])
    if client_ca := _client_ca(given):
        own["tls_client_ca"] = "ssl-ca-certs", client_ca
    if (timeout_s := server_flags.shutdown_timeout_s(given)) is not None:
        own["drain_seconds"] = "shutdown-timeout", timeout_s
    if paths := server_flags.unlogged_paths(given):
        own["unlogged_paths"] = next(name for name in given if "log" in name), ",".join(paths)
    return own


def _client_ca(given: Values) -> str | None:
    """The authority that must have signed clients' certificates, if vLLM's flags require one.

    As in vLLM, --ssl-ca-certs alone does not.
    """
    level = one_value(given, "ssl-cert-reqs") if "ssl-cert-reqs" in given else "0"
    if level == str(ssl.CERT_NONE.value):
        return None
    if level != str(ssl.CERT_REQUIRED.value) or "ssl-ca-certs" not in given:
        raise SetupError("vLLM's --ssl-cert-reqs must be 0, or else 2 with --ssl-ca-certs")
    return one_value(given, "ssl-ca-certs")
