"""Flags that several commands share, and the rule that gives every flag its variable."""

import os
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kvrelay.addresses import LOOPBACK, Address

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_REGISTRY = f"{LOOPBACK}:8100"
DEFAULT_MIN_REMOTE_TOKENS = 128


class _AddressType(click.ParamType[Address]):
    name = "HOST:PORT"

    def convert(self, value: Any, param: Any, ctx: Any) -> Address:
        try:
            return Address.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


ADDRESS = _AddressType()


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "KVRELAY_" + flag.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


def port(flag: str, help: str, default: int = 0) -> Callable[[F], F]:
    shown = True if default else "a free one"
    kind = click.IntRange(0, 65535)
    return option(flag, type=kind, metavar="PORT", default=default, show_default=shown, help=help)


def registry(command: F) -> F:
    return option("--registry", type=ADDRESS, default=DEFAULT_REGISTRY, help="The registry.")(
        command
    )


def host(command: F) -> F:
    return option("--host", default=LOOPBACK, help="The address to listen on.")(command)


def http_port(command: F) -> F:
    return port("--port", "The gateway's HTTP port.", 8000)(command)


def grpc_port(command: F) -> F:
    return port("--grpc-port", "The gateway's gRPC port.")(command)


def redis_url(command: F) -> F:
    text = "Keep the registry's records in this Redis, and not in its memory."
    return option("--redis-url", metavar="URL", help=text)(command)


def transport(command: F) -> F:
    return option("--transport", metavar="NAME", default="auto", help="How blocks move.")(command)


def min_remote_tokens(command: F) -> F:
    return option(
        "--min-remote-tokens",
        type=click.IntRange(min=0),
        metavar="N",
        default=DEFAULT_MIN_REMOTE_TOKENS,
        help="Decode prefills by itself when it lacks fewer tokens. 0: always hand off.",
    )(command)


class EngineCommand(click.Command):
    """Passes what follows `--`, or else KVRELAY_VLLM_FLAGS, as the argument `vllm_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, flags = args[: args.index("--")], args[args.index("--") + 1 :]
        else:
            try:
                flags = shlex.split(os.environ.get("KVRELAY_VLLM_FLAGS", ""))
            except ValueError as error:
                ctx.fail(f"KVRELAY_VLLM_FLAGS: {error}")
        rest = super().parse_args(ctx, args)
        ctx.params["vllm_flags"] = flags
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- VLLM_FLAGS]"]
