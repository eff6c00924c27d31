"""With this folder on PYTHONPATH, each call of a gateway's or a worker's function is logged.

It is logged, with its callers, for as long as the file $TEST_CALLS exists. A profiler would
miss threads and forks, so a call to the logger is compiled into each function instead.
"""

import ast
import builtins
import importlib.machinery
import json
import os
import sys
import time

_PACKAGES = "kvrelay_gateway", "kvrelay_worker"
_Loader = importlib.machinery.SourceFileLoader
_get_code = _Loader.get_code


def _log_call():
    try:
        log = os.open(os.environ["TEST_CALLS"], os.O_WRONLY | os.O_APPEND)
    except (KeyError, FileNotFoundError):
        return
    stack, frame = [], sys._getframe(1)
    path = frame.f_code.co_filename
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            stack.append(frame.f_code.co_qualname)
        frame = frame.f_back
    call = [time.monotonic(), os.environ["TEST_SERVICE"], path, stack]
    os.write(log, json.dumps(call).encode() + b"\n")
    os.close(log)


def _get_logging_code(loader, name):
    if not name.startswith(_PACKAGES):
        return _get_code(loader, name)
    tree = ast.parse(loader.get_data(loader.path))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            has_docstring = ast.get_docstring(node) is not None
            node.body.insert(has_docstring, ast.parse("kvrelay_log_call()").body[0])
    return compile(tree, loader.path, "exec")


builtins.kvrelay_log_call = _log_call
_Loader.get_code = _get_logging_code
