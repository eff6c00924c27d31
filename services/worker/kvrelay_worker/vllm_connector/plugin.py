"""A vLLM plugin that lets `kv_connector` name kvrelay's connector.

Every vLLM process in this environment runs it, so it imports the connector itself only on demand.
"""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvrelay_worker.ascend.old_connectors import ASCEND_NAMES

_CONNECTOR = ("kvrelay_worker.vllm_connector.connector", "KVRelayConnector")


def register() -> None:
    known, add = KVConnectorFactory._registry, KVConnectorFactory.register_connector
    if _CONNECTOR[1] in known:
        return
    borrowed = {name for name in ASCEND_NAMES if name not in known}
    for name in _CONNECTOR[1], *borrowed:
        add(name, *_CONNECTOR)

    # Plugins load in no set order, and vLLM refuses a name twice. So give a borrowed one back.
    def add_or_give_back(name: str, *args: str, **kwargs: str) -> None:
        if name in borrowed:
            borrowed.remove(name)
            known.pop(name, None)
        add(name, *args, **kwargs)

    KVConnectorFactory.register_connector = staticmethod(add_or_give_back)
