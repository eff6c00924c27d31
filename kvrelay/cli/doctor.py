"""`kvrelay doctor`. A check returns what it found, or raises SetupError with the remedy."""

import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

import click

from kvrelay.cli import options
from kvrelay.cli.engine import has_engine
from kvrelay.cli.machine import this_machine
from kvrelay.cli.source import FleetSource, source
from kvrelay.cli.trial import trial_pull
from kvrelay.errors import SetupError

# Each check's name, and either the function that runs it or the reason that it is skipped.
Checks = Iterator[tuple[str, Callable[[], str] | str]]

_ENGINE_PROBE = (
    "import vllm; from kvrelay_worker.supported_vllm import warnings;"
    "print('', vllm.__version__, *warnings(vllm.__version__), sep=chr(0))"
)


@click.command()
@source
@options.redis_url
def doctor(redis_url: str | None, **where: Any) -> None:
    """Check this machine and a running fleet, and say how to mend what is wrong."""
    num_problems = 0
    fleet_checks = _fleet_checks(FleetSource(**where), where["api_key"])
    for name, check in itertools.chain(_machine_checks(redis_url), fleet_checks):
        try:
            if isinstance(check, str):
                verdict = "skip"
                found = check
            else:
                verdict = "ok"
                found = check()
        except SetupError as error:
            verdict = "FAIL"
            found = str(error)
            num_problems += 1
        click.echo(f"{verdict:5} {name}: {found}")
    if num_problems:
        raise SetupError(f"{num_problems} check{'s' * (num_problems > 1)} failed")


def _machine_checks(redis_url: str | None) -> Checks:
    service_checks = entry_points(group="kvrelay.checks")
    if has_engine():
        yield "engine", _check_engine
    else:
        yield "engine", "no vLLM is here; to run a worker, run `kvrelay install-engine`"
    if this_machine().kind == "ascend":
        yield "NPU tools", service_checks["npu"].load()
    else:
        yield "NPU tools", "no NPU is here"
    if redis_url:
        yield "Redis", functools.partial(service_checks["redis"].load(), redis_url)
    else:
        yield "Redis", "no --redis-url was given"


def _check_engine() -> str:
    run = subprocess.run([sys.executable, "-c", _ENGINE_PROBE], capture_output=True, text=True)
    if run.returncode:
        cause = run.stderr.strip().rpartition("\n")[2]
        raise SetupError(
            f"vLLM does not import ({cause}); run `kvrelay install-engine` in a new environment"
        )
    version, *warnings = map(str.strip, run.stdout.split("\0")[1:])
    if warnings:
        raise SetupError(f"{warnings[0]}; install one of those")
    return f"vLLM {version} imports"


def _fleet_checks(source: FleetSource, api_key: str | None) -> Checks:
    """Checks the registry, each model, and a handoff between each pair of workers.

    The first check reads the fleet, so the caller must run it before it takes the next.
    """
    fleet: dict[str, Any] = {}

    def check_registry() -> str:
        try:
            fleet.update(source.read())
        except SetupError as error:
            raise SetupError(
                f"{error}; start the fleet, or name it with --gateway or --registry"
            ) from None
        if refusal := fleet["registry_refusal"]:
            raise SetupError(f"the gateway cannot read it: {refusal}")
        if not fleet["registry_reachable"]:
            raise SetupError("the gateway cannot read it; check its --registry, and Redis")
        if not fleet["models"] and fleet["starting_workers"]:
            raise SetupError("its workers are still starting; wait for them")
        if not fleet["models"]:
            raise SetupError("it lists no worker; start one with `kvrelay worker --role decode`")
        return f"it lists {len(fleet['workers'])} workers"

    yield "registry", check_registry
    for model in fleet.get("models", ()):
        yield f"model {model['name']}", functools.partial(_check_model, model)
    ready = [w for w in fleet.get("workers", ()) if w["state"] == "ready" and w["endpoint"]]
    prefills = [w for w in ready if w["role"] == "prefill"]
    decodes = [w for w in ready if w["role"] == "decode"]
    for prefill, decode in itertools.product(prefills, decodes):
        is_unpaired = any(
            prefill["id"] in pair["prefill"] and decode["id"] in pair["decode"]
            for pair in fleet["unpaired"]
        )
        if set(prefill["models"]) & set(decode["models"]) and not is_unpaired:
            check = functools.partial(trial_pull, prefill, decode, source.cluster, api_key)
            yield f"{prefill['id']} -> {decode['id']}", check


def _check_model(model: dict[str, Any]) -> str:
    if model["problems"]:
        raise SetupError(" ".join([f"it is {model['health']}.", *model["problems"]]))
    return (
        f"{model['prefill_workers']} prefill and {model['decode_workers']} decode workers are ready"
    )
