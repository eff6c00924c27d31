"""Finds each subcommand, and imports it only when it is asked for, so that all start quickly."""

import pkgutil
from importlib.metadata import entry_points

import click

_OWN = {
    name: f"kvrelay.cli.{name}:{name}"
    for name in ("up", "status", "drain", "role", "balance", "doctor", "probe")
} | {"install-engine": "kvrelay.cli.engine:install_engine"}
# The shared library may not import the services, so they declare their commands.
OF_SERVICES = {point.name: point.value for point in entry_points(group="kvrelay.commands")}
NAMES = [*_OWN, *sorted(OF_SERVICES)]


def command_of(name: str) -> click.Command:
    command: click.Command = pkgutil.resolve_name((_OWN | OF_SERVICES)[name])
    return command
