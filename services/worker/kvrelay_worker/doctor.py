"""The checks of `kvrelay doctor` that need the worker's own code."""

import importlib.util
import os

from kvrelay.errors import SetupError
from kvrelay.net.addresses import LOOPBACK
from kvrelay.v1.fleet_pb2 import ROLE_DECODE
from kvrelay_worker.ascend.devices import find_device
from kvrelay_worker.handoff.configure import read_settings


def check_npu() -> str:
    """Finds the first NPU as a worker would, with the same variables. Raises SetupError."""
    for module, remedy in (
        ("torch_npu", "it comes with vllm-ascend, so install that by its own instructions"),
        ("llm_datadist", "it comes with CANN, so source CANN's set_env.sh"),
    ):
        if importlib.util.find_spec(module) is None:
            raise SetupError(f"{module} is missing; {remedy}")
    settings, _ = read_settings("KVRelayConnector", ROLE_DECODE, 0, {}, os.environ)
    device = find_device(settings.for_rank(0).hints, 0, 0, LOOPBACK)
    return f"device {device.device_id} has the address {device.device_ip}"
