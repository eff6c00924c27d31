"""The entry point of the `kvrelay` command."""

import sys
from importlib.metadata import entry_points

import click

from kvrelay.cli.balance import balance
from kvrelay.cli.doctor import doctor
from kvrelay.cli.drain import drain
from kvrelay.cli.engine import install_engine
from kvrelay.cli.probe import probe
from kvrelay.cli.role import role
from kvrelay.cli.status import status
from kvrelay.cli.supervisor import ERROR_INDENT, ERROR_PREFIX
from kvrelay.cli.up import up
from kvrelay.errors import SetupError

_SERVICES = entry_points(group="kvrelay.commands")


class _Commands(click.Group):
    """Adds the services' subcommands, and imports each only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *sorted(_SERVICES.names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _SERVICES.names:
            command: click.Command = _SERVICES[cmd_name].load()
            return command
        return self.commands.get(cmd_name)


@click.group(
    cls=_Commands, commands=[up, status, drain, role, balance, doctor, probe, install_engine]
)
@click.version_option(package_name="kvrelay")
def cli() -> None:
    """Serve a language model with prefill and decode on separate vLLM workers."""


def main() -> None:
    try:
        cli(prog_name="kvrelay")
    except SetupError as error:
        sys.exit(ERROR_PREFIX + str(error).replace("\n", f"\n{ERROR_INDENT}"))
