"""Finds the KVRELAY_ variables that no command reads, which are mistakes."""

import difflib
import re
from collections.abc import Iterable, Mapping

import click

_PREFIX = "KVRELAY_"
_GOALS = "give --ttft-slo-ms and --itl-slo-ms, or nothing"
# What to do about each flag that a user may know from an earlier release.
REMOVED_FLAGS = {"--max-backlog-seconds": _GOALS, "--routing": _GOALS}
# Kubernetes sets these in every pod, for each Service whose name starts with "kvrelay".
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT.*)|PORT_\d+_[A-Z]+(_\w+)?)=.*|.*_PORT=\w+://.*")


def variable_of(flag: str) -> str:
    return _PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def why_unknown(environment: Mapping[str, str], commands: Iterable[click.Command]) -> str | None:
    """Names a variable that none of the commands reads, with its cure.

    It takes no more of `commands` than it must, since each may be slow to import.
    """
    unknown = {
        name
        for name, value in environment.items()
        if name.upper().startswith(_PREFIX) and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    }
    known = {"KVRELAY_VLLM_FLAGS"}
    remaining = iter(commands)
    while unknown - known:
        if not (command := next(remaining, None)):
            return _cure(min(unknown - known), known)
        known |= {str(parameter.envvar) for parameter in command.params}
    return None


def _cure(name: str, known: set[str]) -> str:
    for flag, cure in REMOVED_FLAGS.items():
        if variable_of(flag) == name:
            return f"{name} is no longer a setting; unset it, and {cure}"
    endings = [variable.removeprefix(_PREFIX) for variable in known]
    close = difflib.get_close_matches(name.upper().removeprefix(_PREFIX), endings, n=1)
    cure = f"did you mean {_PREFIX}{close[0]}?" if close else "unset it"
    return f"{name} is no setting of kvrelay; {cure}"
