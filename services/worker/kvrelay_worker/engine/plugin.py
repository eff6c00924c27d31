"""A vLLM plugin that lets `kv_connector` name kvrelay's connector.

Every vLLM process in this environment runs it. So it only adds names, through vLLM's public call,
and watches the model loaders and schedulers of kvrelay's engines.
Only those import the connector.
"""

import contextlib
import importlib.util
from importlib.metadata import entry_points
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvrelay_worker.ascend.old_connectors import ASCEND_NAMES
from kvrelay_worker.vllm_patches.loaders import watch_loaders
from kvrelay_worker.vllm_patches.pacing import watch_schedulers
from kvrelay_worker.vllm_patches.start_errors import watch_start_errors

_CONNECTOR = ("kvrelay_worker.engine.connector", "KVRelayConnector")


def register() -> None:
    for name in {"KVRelayConnector", *ASCEND_NAMES} - _ascend_names_in_other_plugins():
        with contextlib.suppress(ValueError):  # It is registered already.
            KVConnectorFactory.register_connector(name, *_CONNECTOR)
    watch_loaders()
    watch_schedulers()
    watch_start_errors()


def _ascend_names_in_other_plugins() -> set[str]:
    """The old Ascend connector names that another plugin's source mentions, and may register.

    Plugins run in no set order, and one that came later would fail on a name that is taken.
    """
    plugins = entry_points(group="vllm.general_plugins")
    packages = {plugin.module.partition(".")[0] for plugin in plugins} - {"vllm", "kvrelay_worker"}
    files: list[Path] = []
    for spec in filter(None, map(importlib.util.find_spec, packages)):
        for folder in spec.submodule_search_locations or ():
            files += Path(folder).rglob("*.py")
        files += [Path(spec.origin)] if spec.origin else []
    sources = b"".join(file.read_bytes() for file in files if file.is_file())
    return {name for name in ASCEND_NAMES if name.encode() in sources}
