"""The services' commands, which are found by entry point and imported only when asked for."""

from importlib.metadata import entry_points

import click

_ENTRY_POINTS = entry_points(group="kvrelay.commands")
NAMES = sorted(_ENTRY_POINTS.names)


def command_of(name: str) -> click.Command:
    command: click.Command = _ENTRY_POINTS[name].load()
    return command
