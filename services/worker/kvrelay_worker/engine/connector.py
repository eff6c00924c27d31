"""The stable `kv_connector_module_path`. The code is in `kvrelay_worker.vllm_connector`."""

from kvrelay_worker.vllm_connector.connector import KVRelayConnector

__all__ = ["KVRelayConnector"]
