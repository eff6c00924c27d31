"""Checks that every route and server flag of the vLLM that imports here is served or refused."""

import ast
import dataclasses
import re
from pathlib import Path
from unittest import mock

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvrelay.serving_api import routes, server_flags
from kvrelay_gateway.api.own_routes import PAGES
from kvrelay_worker import vllm_versions

_DECLARERS = {"get", "post", "put", "patch", "delete", "websocket", "api_route", "add_api_route"}
# Servers other than the one that `vllm serve` gives its clients.
_OTHER_SERVERS = ("dp_supervisor.py", "run_batch.py")
# vLLM's application follows these itself, or else the worker reads them.
IN_WORKER = {
    *("allowed-origins", "allowed-methods", "allowed-headers", "allow-credentials", "root-path"),
    *("middleware", "enable-request-id-headers", "disable-fastapi-docs", "enable-offline-docs"),
    *("model-tag", "config", "headless", "enable-flash-late-interaction", "mm-tensor-refs-config"),
    *("endpoint-plugin-stop-timeout", "api-server-count", "data-parallel-supervisor-port"),
}


def declared_paths():
    """From the source, since no one server has them all: flags and models turn them on."""
    for file in Path(vllm.__file__).with_name("entrypoints").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            is_call = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _DECLARERS
            path = is_call and node.args and getattr(node.args[0], "value", None)
            if isinstance(path, str) and path.startswith("/") and file.name not in _OTHER_SERVERS:
                yield path


def is_known(path):
    path = re.sub(r"{.*?}", "x", path)
    return bool(routes.relayed(path) or path in PAGES or path in routes.REFUSALS)


def server_flag_names():
    """All but the engine's flags and those of the OpenAI layer, both of which a worker runs."""
    cli_args = vllm_versions.cli_args()
    run = (dataclasses.fields(kind) for kind in (AsyncEngineArgs, cli_args.BaseFrontendArgs))
    with mock.patch.object(current_platform, "device_type", "cpu"):  # 0.36 has no CPU build.
        names = vars(cli_args.make_arg_parser(FlexibleArgumentParser()).parse_args([])).keys()
    return {name.replace("_", "-") for name in names - {f.name for fields in run for f in fields}}


def problems():
    paths, flags = set(declared_paths()), server_flag_names()
    assert len(paths) > 50 and len(flags) > 20
    yield from (f"the route {p} is neither served nor refused" for p in paths if not is_known(p))
    known = {*IN_WORKER, *server_flags.REFUSED, *server_flags.OF_GATEWAY, *server_flags.OF_BOTH}
    yield from (f"--{name} is neither followed nor refused" for name in flags - known)
