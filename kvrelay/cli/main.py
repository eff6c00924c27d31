"""The entry point of the `kvrelay` command."""

import itertools
import os
import sys

import click

from kvrelay.cli import commands
from kvrelay.cli.supervisor import ERROR_INDENT, ERROR_PREFIX
from kvrelay.cli.variables import why_unknown
from kvrelay.errors import SetupError


class _Commands(click.Group):
    """Loads subcommands lazily, and checks the variables before any runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(commands.names())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return commands.command_of(cmd_name) if cmd_name in commands.names() else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps each summary, which click would cut short."""
        found = map(commands.command_of, commands.names())
        with formatter.section("Commands"):
            formatter.write_dl([(str(c.name), c.get_short_help_str(200)) for c in found])

    def check_variables(self, ctx: click.Context) -> None:
        """An unknown variable stops a service. A command that only asks goes on, with a warning."""
        name = str(ctx.invoked_subcommand)
        if name == "probe":  # Its service has checked them, and it must be quick.
            return
        names = itertools.chain([name], commands.names())
        if why := why_unknown(os.environ, map(commands.command_of, names)):
            if name == "up" or name not in commands.OWN:
                raise SetupError(why)
            click.echo(f"kvrelay: warning: {why}", err=True)


@click.group(cls=_Commands)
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
