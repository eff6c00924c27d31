import importlib.util
import os

from kvrelay.addresses import LOOPBACK
from kvrelay.errors import SetupError
from kvrelay_worker.ascend.devices import find_device
from kvrelay_worker.handoff.configure import fleet_role, read_settings


def check_npu() -> str:
    """Finds the first NPU as a worker would, with the same variables. Raises SetupError."""
    for module, remedy in (
        ("torch_npu", "install kvrelay with its `ascend` extra"),
        ("llm_datadist", "it comes with CANN, so source CANN's set_env.sh"),
    ):
        if importlib.util.find_spec(module) is None:
            raise SetupError(f"{module} is missing; {remedy}")
    settings, _ = read_settings("KVRelayConnector", fleet_role("kv_consumer"), 0, {}, os.environ)
    device = find_device(settings.for_rank(0).hints, 0, 0, LOOPBACK)
    return f"device {device.device_id} has the address {device.device_ip}"
