"""What vLLM's flags mean for a worker that is one machine's part of something larger. No I/O.

An engine may span machines. Its first machine is the worker, and the others are its followers.
Data-parallel engines may be on several machines too, and then each machine's are its own workers.
"""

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
    """Has each machine's front end drive that machine's engines, however vLLM was told to."""
    if args.data_parallel_backend == "ray":
        raise SetupError("--data-parallel-backend ray is not supported: start each machine's part")
    if args.data_parallel_size_local == 0:
        raise SetupError("--data-parallel-size-local 0 has no engine: run `kvrelay gateway` there")
    if args.headless and not spans_machines(args):
        raise SetupError("--headless needs --nnodes, or the --data-parallel flags of one machine")
    # The gateway balances the load, so every way of balancing it comes to the same.
    args.headless = is_follower(args)
    args.data_parallel_multi_port_external_lb = False
    is_external = args.data_parallel_external_lb or args.data_parallel_rank is not None
    has_others = args.data_parallel_size > 1 and spans_machines(args)
    args.data_parallel_hybrid_lb = has_others and not (is_external or args.headless)


def _machines_per_engine(args: Namespace) -> int:
    return max(1, int(args.nnodes // args.data_parallel_size))
