"""vLLM's real scheduler and block pool under kvrelay's connector, with no model."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.fleet_pb2 import Handoff, Layout, Worker
from kvrelay_worker.engine.connector import _Results
from kvrelay_worker.engine.pacing import Pacer
from kvrelay_worker.engine.scheduler import SchedulerHooks
from kvrelay_worker.handoff.claimant import Claimant, State
from kvrelay_worker.handoff.owner import Owner
from kvrelay_worker.handoff.starvation import Starvation
from kvrelay_worker.kv.plan import to_tables
from kvrelay_worker.rank.orders import FailOrder, PullOrder, PullResult, ReceiptOrder, Revocation
from kvrelay_worker.transfer_params import to_params
from kvrelay_worker.transports.grants import Grant

BLOCK_SIZE, POOL_BLOCKS, STEP_TOKENS, LEASE_S = 4, 8, 8, 30
# What every step samples.
TOKEN = 7
LAYOUT = Layout(block_size=BLOCK_SIZE, group_block_sizes=[BLOCK_SIZE], tensor_parallel_size=1)


def tiny_config(model, pool_blocks=POOL_BLOCKS, **flags):
    transfer = KVTransferConfig(
        kv_connector="KVRelayConnector",
        kv_connector_module_path="kvrelay_worker.engine.connector",
        kv_role="kv_consumer",
        kv_load_failure_policy="fail",
        kv_connector_extra_config={"registry": "none:1", "worker_id": "w", "control_dir": "none"},
    )
    config = EngineArgs(
        model=str(model),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=min(1024, pool_blocks * BLOCK_SIZE),
        kv_transfer_config=transfer,
        **{"max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 4} | flags,
    ).create_engine_config()
    config.cache_config.block_size = BLOCK_SIZE
    config.cache_config.num_gpu_blocks = pool_blocks + 1  # vLLM keeps one as a placeholder.
    init_none_hash(sha256)
    return config


class Engine:
    """Stands in for the network thread and the rank. `peers` has every engine by its name."""

    def __init__(self, name, config, clock, peers, may_prefill=True):
        num_blocks = config.cache_config.num_gpu_blocks
        spec = FullAttentionSpec(BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32)
        cache = KVCacheConfig(num_blocks, [], [KVCacheGroupSpec(["layer"], spec)])
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), BLOCK_SIZE)
        self._worker = Worker(id=name, layout=LAYOUT, transports=["wire"])
        self._peers, self._ids = peers, itertools.count()
        # By handoff id: the announced records, and the pulls that are live or have ended.
        self.announced, self.pulls, self.outcomes = {}, {}, {}
        # By request id: its last output, once it has ended.
        self.ended = {}
        self.orders = []
        # The handoffs that its rank serves.
        self.granted = set()
        self.owner = Owner(LEASE_S, clock, Mock(), num_blocks - 1)
        self.claimant = Claimant(
            self._worker, SimpleNamespace(started=self._began, ended=self._ended), True
        )
        self.starvation = Starvation(LEASE_S, clock)
        connector = self.scheduler.connector
        connector._mailbox.subscribe(lambda record: self.announced.setdefault(record.id, record))
        network = SimpleNamespace(
            publisher=SimpleNamespace(owner=self.owner, record=self._record),
            lookup=SimpleNamespace(claimant=self.claimant),
        )
        manager, groups = self.scheduler.kv_cache_manager, connector._groups
        connector._hooks = SchedulerHooks(
            self._worker,
            connector._mode,
            connector._mailbox,
            network,
            manager,
            groups,
            None,
            self.starvation,
            may_prefill,
        )

    def pace(self, goals, clock):
        """As under `kvrelay worker`."""
        return Pacer(self.scheduler, goals, self.scheduler.connector._hooks.asked_of, clock)

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def submit(self, token_ids, max_tokens, asked=None, priority=0):
        transfer = asked and to_params(asked)
        is_loan = bool(asked) and asked.HasField("loan")
        params = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": transfer})
        hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
        request = Request(f"r{next(self._ids)}", list(token_ids), params, None, block_hasher=hasher)
        request.priority = priority
        request.abort_immediately = is_loan
        self.scheduler.add_request(request)
        if is_loan:
            self.abort(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self, moves_bytes=True, execute=lambda num_tokens: None):
        """Returns how many tokens it computed for each request."""
        if not self.scheduler.has_requests():
            return {}
        step = self.scheduler.schedule()
        execute(step.total_num_scheduled_tokens)
        orders = step.kv_connector_metadata.orders
        for order in orders:
            if isinstance(order, Grant):
                self.granted.add(order.handoff_id)
            elif isinstance(order, Revocation):
                self.granted.discard(order.handoff_id)
        self.orders += [order for order in orders if isinstance(order, PullOrder)]
        results = [
            PullResult(order.request_id, Fallback.CLAIM_FAILED)
            for order in orders
            if isinstance(order, FailOrder)
        ]
        for order in list(self.orders) if moves_bytes else ():
            if result := self._pull(order):
                self.orders.remove(order)
                results.append(result)
        unpinned = {order.pinned_request_id for order in orders if isinstance(order, Revocation)}
        receipts = [order.number for order in orders if isinstance(order, ReceiptOrder)]
        of_connector = KVConnectorOutput(
            finished_sending=unpinned - {None},
            finished_recving={result.request_id for result in results},
            failed_recving={result.request_id for result in results if result.failure},
            kv_connector_worker_meta=_Results(results, receipts),
        )
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        output = ModelRunnerOutput(
            req_ids=[request.request_id for request in requests],
            req_id_to_index={request.request_id: n for n, request in enumerate(requests)},
            sampled_token_ids=[[TOKEN] * (r.num_computed_tokens >= r.num_tokens) for r in requests],
            kv_connector_output=of_connector,
        )
        for outputs in self.scheduler.update_from_output(step, output).values():
            self.ended |= {one.request_id: one for one in outputs.outputs if one.finished}
        return step.num_scheduled_tokens

    def renew_pins(self):
        """As the network thread does, for as long as a pull lives."""
        for pull in list(self.pulls.values()):
            record = pull.record
            if not self._peers[record.owner.id].owner.renew(record.id, record.secret):
                self.claimant.pin_lost(pull)

    def _pull(self, order):
        """None while its owner still computes."""
        record, next_token = order.handoff, 0
        owner = self._peers[record.owner.id].owner
        if order.is_ahead:
            if not (progress := owner.progress(record.id, record.secret)):
                return PullResult(order.request_id, Fallback.PULL_FAILED, is_void=True)
            if not progress.is_pinned:
                return None
            next_token = progress.next_token
        is_confirmed = record.id in self._peers[record.owner.id].granted
        failure = None if is_confirmed else Fallback.NOT_CONFIRMED
        return PullResult(order.request_id, failure, next_token=next_token)

    def _began(self, pull):
        self.pulls[pull.asked.handoff_id] = pull

    def _ended(self, pull):
        self.outcomes[pull.asked.handoff_id] = self.pulls.pop(pull.asked.handoff_id)
        if pull.state is State.PULLED:
            self._peers[pull.record.owner.id].owner.pulled(pull.record.id)

    def _record(self, pin):
        return Handoff(
            id=pin.handoff_id,
            owner=self._worker,
            digest=pin.digest,
            secret=pin.secret,
            block_tables=to_tables(pin.blocks),
            num_tokens=pin.num_tokens,
            is_loan=pin.is_loan,
        )
