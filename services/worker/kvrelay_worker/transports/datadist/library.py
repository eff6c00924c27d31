"""Every call into llm_datadist and torch_npu. Outcomes come back as status names."""

import functools
import importlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from kvrelay.errors import SetupError, first_line
from kvrelay.net.addresses import Address
from kvrelay.v1.fleet_pb2 import NpuDevice
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.transports.datadist.regions import RegionSet
from kvrelay_worker.transports.datadist.slots import MODEL_ID, ROW_BYTES, Slots
from kvrelay_worker.transports.datadist.statuses import (
    NO_ANSWER,
    SUCCESS,
    Action,
    action_for,
    explain,
)

log = logging.getLogger(__name__)

HIXL = "hixl"
_BUSY_DELAYS_S = (0.05, 0.2, 0.8)
# With TLS between the NPUs, the vendor asks for 2 s at least.
LINK_TIMEOUT_MS = 5000
_MISSING = {
    "llm_datadist": "It comes with CANN, not from pip: install the CANN toolkit,"
    " and source its set_env.sh before starting the worker",
    "torch_npu": "It comes with vllm-ascend: install that by its own instructions",
}


def _load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        cause = f"the datadist transport needs {name} ({first_line(error)})"
        raise SetupError(f"{cause}. {_MISSING[name]}") from None


class Library:
    """A process's only llm_datadist instance. After `start`, any thread may link and pull."""

    def __init__(self, cache: Cache, host_ip: str, uses_hixl: bool) -> None:
        # Whether one link serves both ranks of a pair. With HIXL, it serves only its maker.
        self.shares_links = not uses_hixl
        self._api = _load("llm_datadist")
        self._cache = cache
        self._host_ip = host_ip
        self.ordinal: int = (
            cache.device_index if self._on_npu else _load("torch_npu").npu.current_device()
        )
        # Random, so that a peer's link to an earlier run of this rank never matches this run.
        self.cluster_id = 1 + secrets.randbits(62)
        # The status with which the library failed for good, if it has.
        self.broken_by: str | None = None
        self._registered: dict[int, Any] = {}
        # The peers, by cluster id, whose handshake has outlasted its caller.
        self._unanswered: set[int] = set()

    @property
    def _on_npu(self) -> bool:
        return self._cache.device_type == "npu"

    def start(
        self,
        device: NpuDevice,
        table: str,
        sets: Sequence[RegionSet],
        slots: Slots,
        listen: Address | None,
        timeout_s: float,
    ) -> None:
        """Starts llm_datadist, and registers the cache and the staging buffer.

        `table` describes the NPU to the library. If it is empty, the library finds that out.
        """
        api = self._api
        self.npu = f"{device.server_id}/{device.device_id}" if device.device_ip else ""
        config = api.LLMConfig()
        config.device_id = self.ordinal
        config.sync_kv_timeout = max(1, round(timeout_s * 1000))
        config.enable_cache_manager = True
        config.enable_remote_cache_accessible = True
        config.local_comm_res = table
        if not self.shares_links:
            if not hasattr(config, "transfer_backend"):
                raise SetupError("this CANN's llm_datadist has no HIXL links; install CANN 9.1")
            config.transfer_backend = HIXL
        if listen:
            config.listen_ip_info = str(listen)
        role = api.LLMRole.PROMPT if listen else api.LLMRole.DECODER
        self._engine = api.LLMDataDist(role, self.cluster_id)
        try:
            self._engine.init(config.generate_options())
            # Memory that is registered after a link is made cannot be reached through it.
            for model_id, regions in enumerate(sets):
                shape = self._cache.num_blocks, regions.row_bytes
                self._register(model_id, regions.addresses, shape)
            self._register(MODEL_ID, [slots.address], (slots.num_rows, ROW_BYTES))
        except api.LLMException as error:
            self.close()
            where = f"NPU {device.device_id} at {device.device_ip}" if self.npu else "its NPU"
            cause = f"{error.status_code.name}, {first_line(error)}"
            raise SetupError(f"llm_datadist did not start on {where}: {cause}") from None

    def _register(self, model_id: int, addresses: Sequence[int], shape: tuple[int, int]) -> None:
        api = self._api
        description = api.CacheDesc(
            num_tensors=len(addresses),
            shape=list(shape),
            data_type=api.DataType.DT_INT8,
            placement=api.Placement.DEVICE if self._on_npu else api.Placement.HOST,
        )
        key = api.BlocksCacheKey(self.cluster_id, model_id)
        self._registered[model_id] = self._engine.cache_manager.register_blocks_cache(
            description, list(addresses), key, remote_accessible=True
        )

    def link(self, cluster_id: int, peer: Address, timeout_ms: int) -> str:
        """Links to a peer, and returns the status.

        The library retries a read that times out, so a silent peer holds its call for good. This
        therefore returns NO_ANSWER after twice the timeout, and then at once until that handshake
        ends.
        """
        if cluster_id in self._unanswered:
            return NO_ANSWER
        cluster = self._cluster(cluster_id, peer)
        status: futures.Future[str] = futures.Future()

        def shake_hands() -> None:
            try:
                status.set_result(
                    self._call(lambda: self._engine.link_clusters([cluster], timeout_ms))
                )
            except Exception as error:
                status.set_exception(error)

        def undo(_: object) -> None:
            self.unlink(cluster_id)
            self._unanswered.discard(cluster_id)

        threading.Thread(target=shake_hands, name="kvrelay-link", daemon=True).start()
        if futures.wait([status], 2 * timeout_ms / 1000).done:
            return status.result()
        self._unanswered.add(cluster_id)
        status.add_done_callback(undo)
        return NO_ANSWER

    def unlink(self, cluster_id: int) -> str:
        """Removes this side of a link, and aborts its transfers. Only success says they stopped.

        It is always by force, as the other way waits for the peer with no limit.
        """
        cluster = self._cluster(cluster_id, None)
        return self._call(
            lambda: self._engine.unlink_clusters([cluster], LINK_TIMEOUT_MS, force=True)
        )

    def pull_blocks(
        self, cluster_id: int, model_id: int, source: Sequence[int], destination: Sequence[int]
    ) -> str:
        key = self._api.BlocksCacheKey(cluster_id, model_id)
        cache = self._registered[model_id]
        blocks = list(map(int, source)), list(map(int, destination))
        return self._call(
            lambda: self._engine.cache_manager.pull_blocks(
                key, cache, *blocks, tensor_num_per_layer=1
            )
        )

    def give_up(self, status: str) -> None:
        """Notes that the library has failed for good, so that no later pull tries it."""
        self.broken_by = self.broken_by or status
        log.error("llm_datadist cannot go on: %s", explain(status))

    def close(self) -> None:
        """Unregisters the cache and stops the library. No pull may be running."""
        if self._unanswered:
            log.warning("not stopping llm_datadist, as it still waits for a peer's handshake")
            return
        while self._registered:
            _, cache = self._registered.popitem()
            self._call(
                functools.partial(self._engine.cache_manager.unregister_cache, cache.cache_id)
            )
        self._engine.finalize()

    def _cluster(self, cluster_id: int, peer: Address | None) -> Any:
        cluster = self._api.LLMClusterInfo()
        cluster.remote_cluster_id = cluster_id
        if peer:
            cluster.append_remote_ip_info(*peer)
            cluster.append_local_ip_info(self._host_ip, 0)
        return cluster

    def _call(self, call: Callable[[], Any]) -> str:
        """Makes a call, again while the link is busy, and returns its status."""
        for delay_s in 0, *_BUSY_DELAYS_S:
            time.sleep(delay_s)
            status = self._status_of(call)
            if action_for(status) is not Action.RETRY:
                break
        if action_for(status) is Action.GIVE_UP:
            self.give_up(status)
        return status

    def _status_of(self, call: Callable[[], Any]) -> str:
        try:
            result = call()
        except self._api.LLMException as error:
            return str(error.status_code.name)
        # Linking does not raise: it returns an overall status, and a status for each cluster.
        overall, each = result or (None, ())
        return str(next((status.name for status in (*each, overall) if status), SUCCESS))
