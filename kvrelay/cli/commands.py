"""Finds each subcommand, and imports it only when it is asked for, so that all start quickly."""

import functools
import pkgutil
from collections.abc import Iterator

import click

OWN = {
    name: f"kvrelay.cli.{name}:{name}"
    for name in ("up", "status", "drain", "role", "balance", "doctor", "probe")
} | {"install-engine": "kvrelay.cli.engine:install_engine"}


@functools.cache
def _of_services() -> dict[str, str]:
    """The shared library may not import the services, so they declare their commands."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="kvrelay.commands")}


def names() -> Iterator[str]:
    """Reads the installed packages only if the caller goes on to the services' commands."""
    yield from OWN
    yield from sorted(_of_services())


def command_of(name: str) -> click.Command:
    command: click.Command = pkgutil.resolve_name(OWN.get(name) or _of_services()[name])
    return command
