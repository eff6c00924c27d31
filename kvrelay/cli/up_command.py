"""Gives `kvrelay up` the flags of the services that it starts, beside those that it declares."""

import copy
import functools
import os
from typing import Any

import click

from kvrelay.cli import commands, options

_STARTED = "worker", "gateway", "registry"
# Several processes cannot share what these name, so `up` neither takes them nor passes them on.
PER_PROCESS = {
    *("--grpc-port", "--request-port", "--metrics-port", "--owner-port", "--data-port"),
    *("--device-ids", "--device-ips", "--attach", "--role", "--worker-id", "--registry"),
    *("--advertise-host", "--listen"),
}


class UpCommand(options.EngineCommand):
    """A service's flag reaches it as a variable, which every service of the fleet inherits."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        own = super().get_params(ctx)
        return [*own[: len(self.params)], *self._inherited, *own[len(self.params) :]]

    def cure(self, ctx: click.Context, flag: str) -> str:
        if flag not in PER_PROCESS:
            return super().cure(ctx, flag)
        name = next(name for name, option in _service_options() if option.opts[0] == flag)
        return f"That is for one process alone. Start it with `kvrelay {name}`."

    @functools.cached_property
    def _inherited(self) -> list[click.Parameter]:
        taken = PER_PROCESS | {parameter.opts[0] for parameter in self.params}
        inherited: list[click.Parameter] = []
        for _, option in _service_options():
            if option.opts[0] not in taken:
                taken.add(option.opts[0])
                own = copy.copy(option)
                own.expose_value = False
                own.callback = _pass_on
                inherited.append(own)
        return inherited


def _service_options() -> list[tuple[str, click.Option]]:
    return [
        (name, parameter)
        for name in _STARTED
        for parameter in commands.command_of(name).params
        if isinstance(parameter, click.Option)
    ]


def _pass_on(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
    if ctx.get_parameter_source(str(parameter.name)) is click.core.ParameterSource.COMMANDLINE:
        os.environ[str(parameter.envvar)] = str(value)
