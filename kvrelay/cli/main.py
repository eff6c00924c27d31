"""The entry point of the `kvrelay` command."""

import os
import sys

import click

from kvrelay.cli import services
from kvrelay.cli.balance import balance
from kvrelay.cli.doctor import doctor
from kvrelay.cli.drain import drain
from kvrelay.cli.engine import install_engine
from kvrelay.cli.probe import probe
from kvrelay.cli.role import role
from kvrelay.cli.status import status
from kvrelay.cli.supervisor import ERROR_INDENT, ERROR_PREFIX
from kvrelay.cli.up import up
from kvrelay.cli.variables import why_unknown
from kvrelay.errors import SetupError


class _Commands(click.Group):
    """Adds the services' subcommands, and checks the variables before any command runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *services.NAMES]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in services.NAMES:
            return services.command_of(cmd_name)
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps each summary, which click would cut short."""
        commands = filter(None, (self.get_command(ctx, name) for name in self.list_commands(ctx)))
        with formatter.section("Commands"):
            formatter.write_dl([(str(c.name), c.get_short_help_str(200)) for c in commands])

    def check_variables(self, ctx: click.Context) -> None:
        """An unknown variable stops a service. A command that only asks goes on, with a warning."""
        name = str(ctx.invoked_subcommand)
        if name == "probe":  # Its service has checked them, and it must be quick.
            return
        names = [name, *self.list_commands(ctx)]
        if why := why_unknown(os.environ, filter(None, (self.get_command(ctx, n) for n in names))):
            if name in ("up", *services.NAMES):
                raise SetupError(why)
            click.echo(f"kvrelay: warning: {why}", err=True)


@click.group(
    cls=_Commands, commands=[up, status, drain, role, balance, doctor, probe, install_engine]
)
@click.version_option(package_name="kvrelay")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Serve a language model with prefill and decode on separate vLLM workers."""
    cli.check_variables(ctx)


def main() -> None:
    try:
        cli(prog_name="kvrelay")
    except SetupError as error:
        sys.exit(ERROR_PREFIX + str(error).replace("\n", f"\n{ERROR_INDENT}"))
