"""Flags that several commands share, and the rule that gives every flag its variable."""

import math
import os
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kvrelay.cli.variables import REMOVED_FLAGS, variable_of
from kvrelay.net.addresses import LOOPBACK, Address, parse_addresses, read_host
from kvrelay.net.network import DEFAULT_PEER_TIMEOUT_S

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_REGISTRY = f"{LOOPBACK}:8100"


class _AddressType(click.ParamType[Address]):
    name = "HOST:PORT"

    def convert(self, value: Any, param: Any, ctx: Any) -> Address:
        try:
            return Address.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _AddressesType(click.ParamType[list[Address]]):
    name = "HOST:PORT,..."

    def convert(self, value: Any, param: Any, ctx: Any) -> list[Address]:
        try:
            return value if isinstance(value, list) else parse_addresses(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class NumberRange(click.FloatRange):
    """Click's range lets NaN through, since no comparison with it holds."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


GOAL = NumberRange(0, 1e9, min_open=True)
ADDRESS = _AddressType()
ADDRESSES = _AddressesType()


class _Secret(click.Option):
    """An option that keeps an empty variable's value, so that it can be refused.

    Click takes an empty variable for an unset one, which would silently turn authentication off.
    """

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return os.environ.get(str(self.envvar))


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """A click option that a variable can also set: --some-flag has KVRELAY_SOME_FLAG."""
    settings.setdefault("show_default", True)
    return click.option(flag, *names, envvar=variable_of(flag), show_envvar=True, **settings)


def port(flag: str, help: str, default: int = 0) -> Callable[[F], F]:
    shown = True if default else "a free one"
    kind = click.IntRange(0, 65535)
    return option(flag, type=kind, metavar="PORT", default=default, show_default=shown, help=help)


def registry(command: F) -> F:
    text = "The registry, or several of its replicas."
    return option("--registry", type=ADDRESSES, default=DEFAULT_REGISTRY, help=text)(command)


def stack(command: F, *flags: Callable[[F], F]) -> F:
    """Adds several options to a command, as if they were decorators in this order."""
    for flag in reversed(flags):
        command = flag(command)
    return command


def _file(flag: str, help: str) -> Callable[[F], F]:
    return option(flag, metavar="FILE", help=help)


def cluster(command: F) -> F:
    """Adds the flags that `cluster_network` takes."""
    return stack(
        command,
        option("--cluster-token", cls=_Secret, metavar="SECRET", help="The fleet's one secret."),
        _file("--cluster-tls-ca", "Trust this authority, in place of the token's."),
        _file("--cluster-tls-cert", "This service's certificate within the fleet."),
        _file("--cluster-tls-key", "That certificate's key."),
        option("--cluster-tls-name", metavar="NAME", help="The name in every peer's certificate."),
        option("--cluster-mtls", is_flag=True, help="Admit only peers with a certificate."),
        option(
            "--peer-timeout-seconds",
            type=NumberRange(min=3, max=3600),
            default=DEFAULT_PEER_TIMEOUT_S,
            help="How long a peer may be silent before it counts as dead.",
        ),
    )


def cluster_from_variables() -> dict[str, Any]:
    """Reads `cluster_network`'s arguments from variables, for a command without those flags."""
    command = click.command()(cluster(lambda **flags: flags))
    return dict(command.main([], standalone_mode=False))


def _export(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    """Puts a flag's value in its variable, where this process and its children read it."""
    if value and value != param.default:
        os.environ[str(param.envvar)] = value
    else:
        os.environ.pop(str(param.envvar), None)


def telemetry(command: F) -> F:
    exported: dict[str, Any] = {"callback": _export, "expose_value": False}
    formats = click.Choice(["text", "json"])
    return stack(
        command,
        option("--log-format", type=formats, default="text", help="How to log.", **exported),
        option(
            "--otlp-endpoint",
            metavar="URL",
            help="Send traces here, by OTLP over gRPC.",
            **exported,
        ),
    )


def metrics_port(command: F) -> F:
    return port("--metrics-port", "The port for Prometheus.")(command)


def insecure(command: F) -> F:
    text = "Listen beyond loopback with no cluster token, or as a gateway with no API key."
    return option("--insecure", is_flag=True, help=text)(command)


def api_key(command: F) -> F:
    text = "The gateway's API key, or several with commas."
    return option("--api-key", cls=_Secret, metavar="KEY", help=text)(command)


def tls(command: F) -> F:
    return stack(
        command,
        _file("--tls-cert", "Serve clients over TLS, with this certificate."),
        _file("--tls-key", "That certificate's key."),
    )


def tls_client_ca(command: F) -> F:
    return _file("--tls-client-ca", "Admit only clients that this signed for.")(command)


def drain_seconds(default: int) -> Callable[[F], F]:
    text = "How long to go on with running requests after SIGTERM."
    return option("--drain-seconds", type=click.IntRange(min=0), default=default, help=text)


def unlogged_paths(command: F) -> F:
    text = "The routes that get no line in the access log, or * for all."
    return option("--unlogged-paths", metavar="PATH,...", help=text)(command)


def is_given(name: str) -> bool:
    """Whether the user set this parameter of the running command, by its flag or its variable."""
    source = click.get_current_context().get_parameter_source(name)
    return source is not click.core.ParameterSource.DEFAULT


def verify(command: F) -> F:
    return option(
        "--verify",
        type=click.Choice(["auto", "full", "sample", "off"]),
        default="auto",
        help="Which pulled bytes are checked. auto: all that cross a socket or a device's link."
        " Of two workers, the stricter counts.",
    )(command)


def on_handoff_failure(command: F) -> F:
    return option(
        "--on-handoff-failure",
        type=click.Choice(["recompute", "fail"]),
        default="recompute",
        help="What decode does when no prefill worker could hand a prompt off.",
    )(command)


def max_requests(default: int) -> Callable[[F], F]:
    text = "How many requests it holds at once. More are turned away."
    return option(
        "--max-requests", type=click.IntRange(min=1), metavar="N", default=default, help=text
    )


def host(text: str = "The address to listen on.") -> Callable[[F], F]:
    return option("--host", type=read_host, metavar="HOST", default=LOOPBACK, help=text)


def http_port(command: F) -> F:
    return port("--port", "The gateway's HTTP port.", 8000)(command)


def grpc_port(command: F) -> F:
    return port("--grpc-port", "The gateway's gRPC port.")(command)


def redis_url(command: F) -> F:
    text = "Keep the registry's records in this Redis, and not in its memory."
    return option("--redis-url", metavar="URL", help=text)(command)


def transport(command: F) -> F:
    return option("--transport", metavar="NAME", default="auto", help="How blocks move.")(command)


def borrow(command: F) -> F:
    return option(
        "--borrow",
        type=click.Choice(["auto", "always", "never"]),
        default="auto",
        help="When to pull a prefix that a peer has cached. auto: if that beats computing it.",
    )(command)


def goals(command: F) -> F:
    for flag, help_text, default in (
        (
            "--overdue-seconds",
            "A prompt that has waited this long goes first.",
            "18 first-token goals",
        ),
        (
            "--itl-slo-ms",
            "The goal for a request's p99 time between tokens.",
            "from the engine's speed",
        ),
        ("--ttft-slo-ms", "The goal for the time to the first token.", "from the engine's speed"),
    ):
        command = option(flag, type=GOAL, help=help_text, show_default=default)(command)
    return command


def min_remote_tokens(command: F) -> F:
    return option(
        "--min-remote-tokens",
        type=click.IntRange(min=0),
        metavar="N",
        show_default="from the prefill worker's speed",
        help="Decode prefills by itself when it lacks fewer tokens. 0: always hand off.",
    )(command)


class EngineCommand(click.Command):
    """Passes KVRELAY_VLLM_FLAGS, and then what follows `--`, as the argument `vllm_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            flags = shlex.split(os.environ.get("KVRELAY_VLLM_FLAGS", ""))
        except ValueError as error:
            ctx.fail(f"KVRELAY_VLLM_FLAGS: {error}")
        if "--" in args:
            dashes = args.index("--")
            flags += args[dashes + 1 :]
            args = args[:dashes]
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ctx.fail(f"{error.format_message()}\n{self.cure(ctx, error.option_name)}")
        ctx.params["vllm_flags"] = flags
        return rest

    def cure(self, ctx: click.Context, flag: str) -> str:
        """What to do about a flag that this command does not have."""
        if flag in REMOVED_FLAGS:
            return f"That flag is gone: {REMOVED_FLAGS[flag]}."
        return f"vLLM's flags go after two dashes: {ctx.command_path} ... -- {flag} ..."

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- VLLM_FLAGS]"]
