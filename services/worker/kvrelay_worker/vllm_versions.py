"""What differs between the releases of vLLM that kvrelay supports."""

import importlib
import importlib.util
from argparse import Namespace
from typing import Any

import vllm


def cli_args() -> Any:
    """The module with the server's argument parser, which 0.35 has moved."""
    old = "vllm.entrypoints.launchers.cli_args"
    new = "vllm.entrypoints.common.cli_args"
    return importlib.import_module(old if importlib.util.find_spec(old) else new)


def validate_server_args(args: Namespace) -> None:
    home = cli_args()
    if not hasattr(home, "validate_api_server_args"):
        home = importlib.import_module("vllm.entrypoints.launchers.launcher")
    home.validate_api_server_args(args)


def registering_access() -> Any:
    """Asks for memory that NIXL can register, and that a peer on this host can map over NVLink."""
    access = importlib.import_module("vllm.config.kv_transfer").KVCacheAccess
    return access.REGISTERS | access.EXPORTS_FABRIC


def returns_routed_experts(config: Any) -> bool:
    """Whether --enable-return-routed-experts is on. Its place in the config changed after 0.30."""
    home = getattr(config, "aux_output_config", config.model_config)
    return bool(home.enable_return_routed_experts)


def configure_logging(args: Namespace) -> None:
    """Applies --log-level and the like, which vLLM 0.30 does not have."""
    if configure := getattr(vllm.logger, "configure_logging_from_args", None):
        configure(args)
