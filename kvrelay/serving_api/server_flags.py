"""What becomes of the settings of vLLM's own HTTP server, which a worker does not run. No I/O.

Any flag that is not named here takes effect in the worker, as it would in `vllm serve`.
"""

from collections.abc import Mapping

from kvrelay.errors import SetupError
from kvrelay.serving_api import limits
from kvrelay.serving_api.vllm_flags import Values, one_value
from kvrelay.telemetry.logs import EVERY_PATH

KEY_VARIABLE = "VLLM_API_KEY"
# `kvrelay up` gives these to its gateway, as the flag on the right. A worker refuses them.
OF_GATEWAY = {
    "host": "--host",
    "port": "--port",
    "ssl-certfile": "--tls-cert",
    "ssl-keyfile": "--tls-key",
    "ssl-ca-certs": "--tls-client-ca",
    "ssl-cert-reqs": "--tls-client-ca",
}
# `up` gives these to its gateway too, but they also take effect in a worker.
OF_BOTH = (
    *("api-key", "shutdown-timeout", "uvicorn-log-level"),
    *("disable-uvicorn-access-log", "disable-access-log-for-endpoints"),
)

_NO_SUPERVISOR = "each front end watches its own engine; see --max-step-seconds"
_OWN_GRPC = "the gateway has a gRPC API of its own, at kvrelay's --grpc-port"
REFUSED = {
    "uds": "the gateway listens on TCP; use --host 127.0.0.1",
    "grpc": _OWN_GRPC,
    "grpc-port": _OWN_GRPC,
    "enable-ssl-refresh": "to renew a certificate, restart the gateways one at a time",
    "ssl-ciphers": "the gateway offers ECDHE with AES-GCM or ChaCha20; for others, use a proxy",
    "h11-max-incomplete-event-size": f"the gateway's limit is {limits.MAX_HEADER_BYTES >> 10} KiB",
    "h11-max-header-count": f"the gateway's limit is {limits.MAX_HEADERS}",
    "headless-client-handshake-address": "each worker starts the engines that it serves",
    "dp-supervisor-probe-interval-s": _NO_SUPERVISOR,
    "dp-supervisor-probe-timeout-s": _NO_SUPERVISOR,
    "dp-supervisor-probe-failure-threshold": _NO_SUPERVISOR,
    "enable-elastic-ep": "to scale, start or drain whole workers",
    "enable-fault-tolerance": "a worker whose engine fails exits, and its streams move",
}
_RUST_VARIABLE = "VLLM_USE_RUST_FRONTEND"
_REFUSED_VARIABLES = {
    # vLLM's engine reads it too, and then leaves some models' media to a front end that is absent.
    _RUST_VARIABLE: "a worker runs vLLM's Python front end, by default one for each engine",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "a worker whose engine dies exits, to be restarted",
    # A prompt goes to the engine anew while its failed pull may still hold blocks under its id.
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "request ids must be unique",
}


def refuse_unsupported(given: Values, environment: Mapping[str, str]) -> None:
    """Raises SetupError for the first setting that can take no effect under kvrelay."""
    for name in given:
        if name in REFUSED:
            raise SetupError(f"vLLM's --{name} is not supported: {REFUSED[name]}")
    for name, why in _REFUSED_VARIABLES.items():
        value = environment.get(name, "").strip().lower()
        allows_python = name == _RUST_VARIABLE and value == "auto"
        if value not in ("", "0", "false") and not allows_python:
            raise SetupError(f"unset {name}: {why}")
    idle_s = environment.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "")
    if idle_s.isdecimal() and int(idle_s) > limits.IDLE_DEADLINE_S:
        raise SetupError(
            "unset VLLM_HTTP_TIMEOUT_KEEP_ALIVE: the gateway keeps an idle connection for"
            f" {limits.IDLE_DEADLINE_S} s, and no longer"
        )


def refuse_gateways(given: Values) -> None:
    """Raises SetupError if a worker is given a flag that only a gateway can follow."""
    for name in given:
        if name in OF_GATEWAY:
            raise SetupError(
                f"vLLM's --{name} can take no effect on one worker, since clients reach only the"
                f" gateway; give the gateway {OF_GATEWAY[name]}"
            )


def unlogged_paths(given: Values) -> list[str]:
    """The paths that these flags keep out of the access log."""
    level = one_value(given, "uvicorn-log-level") if "uvicorn-log-level" in given else "info"
    if "disable-uvicorn-access-log" in given or level in ("warning", "error", "critical"):
        return [EVERY_PATH]
    if level != "info":
        raise SetupError(f"vLLM's --uvicorn-log-level {level} is not supported: use info")
    listed = ",".join(given.get("disable-access-log-for-endpoints", ()))
    return [path.strip() for path in listed.split(",") if path.strip()]


def shutdown_timeout_s(given: Values) -> int | None:
    """The value of vLLM's --shutdown-timeout, if it was given. Raises SetupError."""
    if "shutdown-timeout" not in given:
        return None
    text = one_value(given, "shutdown-timeout")
    if not text.isdecimal():
        raise SetupError(f"vLLM's --shutdown-timeout takes whole seconds, not {text!r}")
    return int(text)
