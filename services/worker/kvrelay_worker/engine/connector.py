"""KVRelayConnector, the class that vLLM calls.

vLLM makes one instance in the scheduler's process, which passes its hooks on to `scheduler.py`,
and one in each rank's process, which passes them on to `rank/rank.py`.
"""

import atexit
import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvrelay.errors import SetupError
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.scheduling.goals import Goals
from kvrelay.telemetry import logs
from kvrelay.v1.fleet_pb2 import WORKER_STATE_READY, Worker, WorkerStatus
from kvrelay_worker import supported_vllm, transports, vllm_versions
from kvrelay_worker.ascend.decode_only import why_no_prefill
from kvrelay_worker.ascend.old_connectors import ASCEND_NAMES
from kvrelay_worker.engine.pacing import Pacer, why_untimed
from kvrelay_worker.engine.replay import Replayer
from kvrelay_worker.engine.scheduler import SchedulerHooks
from kvrelay_worker.handoff.configure import ROLES_BY_KV_ROLE, read_settings
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.network_thread import NetworkThread
from kvrelay_worker.handoff.standalone_mode import StandaloneMode
from kvrelay_worker.handoff.starvation import Starvation
from kvrelay_worker.handoff.worker_mode import WorkerMode
from kvrelay_worker.rank.description import RankInfo, combine_ranks
from kvrelay_worker.rank.orders import Order, PullResult
from kvrelay_worker.rank.rank import Rank
from kvrelay_worker.vllm_groups import bytes_per_token, cache_groups, has_latest_state
from kvrelay_worker.vllm_model import (
    check_supported,
    hands_out_idle_blocks,
    has_unsettled_state,
    loaded_config_digest,
    model_identity,
)
from kvrelay_worker.vllm_patches.cpu_engine import patch_cpu_engine
from kvrelay_worker.vllm_patches.loaders import loaded_weights
from kvrelay_worker.vllm_patches.naps import ALARM, nap_while, pause_after_empty_steps
from kvrelay_worker.vllm_rank.layout import describe_layout
from kvrelay_worker.vllm_rank.tensors import describe_cache

log = logging.getLogger(__name__)


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What each rank sends the scheduler once, at start-up."""

    info: RankInfo
    config_digest: str
    weights_digest: str


@dataclass
class _Step(base.KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler sends its ranks with each step."""

    orders: list[Order]

    def anon_repr(self) -> str:
        """What vLLM logs when its engine fails. It would otherwise walk down to the secrets."""
        return repr(self.orders)


@dataclass
class _Results(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What the ranks send back after a step."""

    results: list[PullResult]
    receipts: list[int]

    def aggregate(self, other: "_Results") -> "_Results":
        return _Results(self.results + other.results, self.receipts + other.receipts)


_NO_RESULTS = _Results([], [])


class KVRelayConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """The KV connector of both roles: it pins this engine's blocks, and pulls those of peers."""

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _set_up_logs()
        transfer = vllm_config.kv_transfer_config
        self._fleet_role = ROLES_BY_KV_ROLE[transfer.kv_role]
        settings, notes = read_settings(
            transfer.kv_connector,
            self._fleet_role,
            transfer.kv_port,
            transfer.kv_connector_extra_config,
            os.environ,
        )
        parallel = vllm_config.parallel_config
        self._settings = settings.for_engine(
            parallel.data_parallel_rank_local or 0, parallel.world_size
        )
        self._mailbox = Mailbox()
        self._mode: Mode = (
            WorkerMode(self._settings, self._mailbox)
            if settings.control_dir
            else StandaloneMode(self._settings, self._fleet_role)
        )
        if role is base.KVConnectorRole.SCHEDULER:
            for note in notes + supported_vllm.warnings(vllm.__version__):
                log.warning("%s", note)
            if not settings.control_dir:
                pause_after_empty_steps()
        self._groups = cache_groups(vllm_config, kv_cache_config)
        self._on_shutdown = contextlib.ExitStack()
        self._results: list[PullResult] = []
        # Requests that the scheduler has and does not run, for the fleet's queue metric.
        self._waiting_ids: set[str] = set()
        self._pacer: Pacer | None = None
        self._starvation = Starvation(settings.pin_lease_seconds, time.monotonic)
        with self._reporting_errors():
            self._settings.check()
            check_supported(vllm_config, kv_cache_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: object) -> Any:
        """Asks for cache memory that NIXL can register. vLLM calls this from 0.35."""
        return vllm_versions.registering_access()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """On a GPU, asks for heads before tokens, so that a range of heads is contiguous."""
        has_heads = vllm_config.model_config and not vllm_config.model_config.use_mla
        return "LBHNC" if has_heads and current_platform.is_cuda_alike() else None

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: object) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """Lets vLLM 0.35 notice a finished pull between two steps."""
        return True

    def shutdown(self) -> None:
        self._on_shutdown.close()

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Leaves a SetupError where the front end will find it, and raises it again."""
        try:
            yield
        except SetupError as error:
            if self._settings.control_dir:  # In a stock vLLM, its own log shows the error.
                self._settings.error_file.write_text(str(error))
            raise

    # In each rank's process.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        cache_config = self._kv_cache_config
        stage_start = get_pp_group().rank_in_group * config.parallel_config.tensor_parallel_size
        rank = stage_start + get_tensor_model_parallel_rank()
        with self._reporting_errors():
            self._weights_digest = loaded_weights(config)
            cache = describe_cache(kv_caches, config, cache_config, rank - stage_start)
            settings = self._settings.for_rank(rank)
            names = transports.choose(self._settings.transport, cache, settings.network)
            self._rank = Rank(
                names, settings, cache, hands_out_idle_blocks(config), ALARM.ring, kv_caches
            )
        self._on_shutdown.callback(self._rank.close)
        if cache.device_type == "cpu":
            patch_cpu_engine()
        registrations = self._rank.transports.registrations
        self._rank_info = RankInfo(*describe_layout(cache, config, cache_config), registrations)
        if rank == 0:
            is_ascend_name = self._kv_transfer_config.kv_connector in ASCEND_NAMES
            why = ", as there is no NPU" if is_ascend_name and cache.device_type != "npu" else ""
            log.info("blocks move over the %s transport%s", " or ".join(registrations), why)

    def get_handshake_metadata(self) -> _Handshake:
        config_digest = loaded_config_digest(self._vllm_config)
        return _Handshake(self._rank_info, config_digest, self._weights_digest)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._rank.start_step(self._get_connector_metadata().orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        if not self._rank.has_news():
            return base.KVConnectorTransferResults()
        # The scheduler hears of a failure at once, so that a front end can go on without the
        # request. vLLM hears only when no read can write: until then it keeps the request's
        # blocks, even through an abort.
        self._results += self._rank.take_results()
        settled = self._rank.take_settled()
        return base.KVConnectorTransferResults(
            finished_sending=self._rank.take_unpinned(),
            finished_recving={result.request_id for result in settled},
            failed_recving={result.request_id for result in settled if result.failure},
        )

    def build_connector_worker_meta(self) -> _Results | None:
        results = self._results
        self._results = []
        receipts = self._rank.take_receipts()
        return _Results(results, receipts) if results or receipts else None

    def has_connector_metadata(self) -> bool:
        """Tells vLLM not to call the next two hooks, around every layer's attention."""
        return False

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, since a request runs only once its whole pull has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since peers read the blocks in place."""

    def wait_for_save(self) -> None:
        self._rank.end_step()

    # In the scheduler's process.

    def pace(self, scheduler: Any) -> None:
        """Under `kvrelay worker`, this is called with vLLM's scheduler before its first step."""
        settings = self._settings
        goals = Goals(
            settings.ttft_slo_ms / 1000, settings.itl_slo_ms / 1000, settings.overdue_seconds
        )
        with self._reporting_errors():
            if goals.itl_s and (why := why_untimed(self._vllm_config)):
                raise SetupError(f"--itl-slo-ms can take no effect, since {why}")
        self._pacer = Pacer(scheduler, goals, lambda request: self._hooks.asked_of(request))
        # A rank in another process can tell of a pull's end only in a step.
        hears_of_pulls = self._vllm_config.parallel_config.distributed_executor_backend == "uni"

        def is_idle() -> bool:
            if scheduler.running:
                return False
            _, num_waiting = scheduler.get_request_counts()
            return (hears_of_pulls or not num_waiting) and self._hooks.only_waits(num_waiting)

        nap_while(is_idle)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], _Handshake]
    ) -> None:
        """Describes the worker, and starts the network thread and the scheduler's hooks.

        This is the last hook of start-up: every rank has registered its cache.
        """
        config = self._vllm_config
        has_state = has_latest_state(self._groups)
        weights = [metadata[rank].weights_digest for rank in sorted(metadata)]
        with self._reporting_errors():
            worker = Worker(
                id=self._settings.worker_id,
                incarnation=secrets.token_hex(8),
                protocol_version=PROTOCOL_VERSION,
                models=[self._vllm_config.model_config.served_model_name],
                identity=model_identity(config, metadata[0, 0].config_digest, weights),
                pid=os.getpid(),
                hostname=socket.gethostname(),
                tier_tokens=self._tier_tokens(),
                max_sequences=config.scheduler_config.max_num_seqs,
                lends=config.cache_config.enable_prefix_caching and not has_state,
                moves_requests=not (has_state and has_unsettled_state(config)),
            )
            worker.MergeFrom(combine_ranks([metadata[key].info for key in sorted(metadata)]))
            network = NetworkThread(
                self._settings, self._mode, self._mailbox, worker, self._engine_status, ALARM.ring
            )
        self._on_shutdown.callback(network.stop)
        atexit.register(network.stop)  # An offline engine may end without being shut down.
        manager = self._kv_cache_manager
        replayer = Replayer(self._vllm_config)
        self._hooks = SchedulerHooks(
            worker,
            self._mode,
            self._mailbox,
            network,
            manager,
            self._groups,
            replayer,
            self._starvation,
            may_prefill=not why_no_prefill(config),
        )

    def _tier_tokens(self) -> int:
        """How many tokens fit in an offloading connector's tier, which routing counts as cache."""
        size_bytes = self._settings.tier_gib * (1 << 30)
        ranks = self._vllm_config.parallel_config.tensor_parallel_size
        return int(size_bytes / (ranks * bytes_per_token(self._groups)))

    def _engine_status(self) -> WorkerStatus:
        pool = self._kv_cache_manager.block_pool
        status = WorkerStatus(
            state=WORKER_STATE_READY,
            role=self._fleet_role,
            total_blocks=pool.num_gpu_blocks - 1,  # vLLM keeps one as a placeholder.
            free_blocks=pool.get_num_free_blocks(),
            waiting_sequences=len(self._waiting_ids),
            is_starved=self._starvation.is_noticed,
            starvations=self._starvation.count,
        )
        if self._pacer:
            status.MergeFrom(self._pacer.status())
        return status

    def on_new_request(self, request: Request) -> None:
        self._waiting_ids.add(request.request_id)
        self._hooks.arrived(request)
        if self._pacer:
            self._pacer.note_arrival(request)

    def may_load_async(self, request: Request) -> bool:
        """Whether the request pulls, which vLLM 0.35 then starts even while its batch is full."""
        return self._mode.read_request(request.kv_transfer_params, False).HasField("pull")

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """The groups that a pull fills: all, and not only those that a prefix cache would hold."""
        return tuple(range(len(self._groups)))

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_tokens = self._hooks.tokens_to_load(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._hooks.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Step:
        self._waiting_ids.difference_update(scheduler_output.num_scheduled_tokens)
        self._waiting_ids.update(scheduler_output.preempted_req_ids or ())
        return _Step(self._hooks.orders(scheduler_output))

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        meta = connector_output.kv_connector_worker_meta or _NO_RESULTS
        self._hooks.reported(connector_output, meta.results, meta.receipts)
        if connector_output.finished_recving:
            ALARM.ring()  # This step may have been empty, but the next can run those requests.

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._waiting_ids.discard(request.request_id)
        params = self._hooks.finished(request, block_ids)
        return params is not None, params

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """The same for one group. MultiConnector calls it if another child knows only one."""
        return self.request_finished_all_groups(request, (block_ids,))


def _set_up_logs() -> None:
    """Gives kvrelay's loggers a handler, since vLLM's child processes set up only its own."""
    for package in logs.PACKAGES:
        logger = logging.getLogger(package)
        if not logger.hasHandlers():
            logger.handlers = [logs.new_handler()]
            logger.setLevel(logging.INFO)
