"""What vLLM's flags mean for a worker that is one machine's part of something larger. No I/O.

An engine may span machines. Its first machine is the worker, and the others are its followers.
Data-parallel engines may be on several machines too, and then each machine's are its own workers.
"""

import copy
from argparse import Namespace

from kvrelay.errors import SetupError


def spans_machines(args: Namespace) -> bool:
    """Whether vLLM's own sockets must be open to another server's processes."""
    is_external = args.data_parallel_external_lb or args.data_parallel_rank is not None
    has_all = args.data_parallel_size_local in (None, args.data_parallel_size)
    return bool(args.nnodes > 1 or (args.data_parallel_size > 1 and (is_external or not has_all)))


def is_follower(args: Namespace) -> bool:
    """Whether this machine runs only ranks, of an engine whose scheduler is on another."""
    return bool(args.node_rank % _machines_per_engine(args))


def shared_engine_name(args: Namespace) -> str | None:
    """For an engine that spans machines, a name that each of them works out alike."""
    if (count := _machines_per_engine(args)) == 1:
        return None
    return f"{args.master_addr}:{args.master_port}/{args.node_rank // count}"


def serve_local_engines(args: Namespace) -> None:
    """Has each machine's front ends drive that machine's engines, however vLLM was told to."""
    if args.data_parallel_backend == "ray":
        raise SetupError("--data-parallel-backend ray is not supported: start each machine's part")
    if args.data_parallel_size_local == 0:
        raise SetupError("--data-parallel-size-local 0 has no engine: run `kvrelay gateway` there")
    if args.headless and not spans_machines(args):
        raise SetupError("--headless needs --nnodes, or the --data-parallel flags of one machine")
    # As in `vllm serve`, since one Python process cannot stream what several accelerators make.
    if args.api_server_count is None or args.data_parallel_multi_port_external_lb:
        args.api_server_count = num_local_engines(args)
    # The gateway balances the load, so every way of balancing it comes to the same.
    args.headless = is_follower(args)
    args.data_parallel_multi_port_external_lb = False
    is_external = args.data_parallel_external_lb or args.data_parallel_rank is not None
    has_others = args.data_parallel_size > 1 and spans_machines(args)
    args.data_parallel_hybrid_lb = has_others and not (is_external or args.headless)


def num_local_engines(args: Namespace) -> int:
    if args.data_parallel_external_lb or args.data_parallel_rank is not None:
        return 1
    return int(args.data_parallel_size_local or max(1, args.data_parallel_size // args.nnodes))


def as_own_server(args: Namespace, index: int, shares_experts: bool) -> Namespace:
    """The arguments with which a process runs just one of this machine's data-parallel engines."""
    own = copy.deepcopy(args)
    num_devices = args.tensor_parallel_size * args.pipeline_parallel_size
    devices = slice(index * num_devices, (index + 1) * num_devices)
    own.device_ids = args.device_ids or list(range(devices.stop))
    for name in "device_ids", "numa_bind_nodes", "numa_bind_cpus":
        if values := getattr(own, name):
            setattr(own, name, values[devices])
    own.data_parallel_start_rank = None
    own.data_parallel_hybrid_lb = False
    own.nnodes = 1
    own.node_rank = 0
    if shares_experts:
        first = args.data_parallel_start_rank or args.node_rank * num_local_engines(args)
        own.data_parallel_rank = first + index
        own.data_parallel_size_local = 1
        own.data_parallel_external_lb = True
        if args.nnodes > 1:
            own.data_parallel_address = args.data_parallel_address or args.master_addr
    else:  # vLLM then refuses a rank, as such engines have nothing to say to each other.
        own.data_parallel_size = 1
        own.data_parallel_size_local = None
    return own


def _machines_per_engine(args: Namespace) -> int:
    return max(1, int(args.nnodes // args.data_parallel_size))
