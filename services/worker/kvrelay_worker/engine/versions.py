"""The names that have moved between vLLM's releases."""

import importlib.util

if importlib.util.find_spec("vllm.entrypoints.launchers.cli_args"):
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.entrypoints.launchers.launcher import validate_api_server_args
else:  # As in 0.35.
    from vllm.entrypoints.common.cli_args import (
        make_arg_parser,
        validate_api_server_args,
        validate_parsed_serve_args,
    )

__all__ = ["make_arg_parser", "validate_api_server_args", "validate_parsed_serve_args"]
