"""Loaded into NixlConnector's engines as a worker extension, to turn off NIXL's progress thread.

That thread spins, so on a CPU it would take half of its engine's core. vLLM has no setting for it.
"""

import functools

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

base_worker.nixl_agent_config = functools.partial(
    base_worker.nixl_agent_config, enable_prog_thread=False
)


class Extension:
    pass
