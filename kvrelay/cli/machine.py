"""What hardware this machine has, and how the engines of `kvrelay up` share it."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.errors import SetupError

# For each kind of accelerator: its device files, and the variable that limits a process to some.
_ACCELERATORS = {
    "cuda": (r"nvidia\d+", "CUDA_VISIBLE_DEVICES"),
    "ascend": (r"davinci\d+", "ASCEND_RT_VISIBLE_DEVICES"),
    "neuron": (r"neuron\d+", "NEURON_VISIBLE_DEVICES"),
    "rocm": (r"kfd", "HIP_VISIBLE_DEVICES"),
}
# Less than vLLM's default for one engine, since each process has a context of its own too.
_SHARED_DEVICE_MEMORY = 0.8


@dataclass(frozen=True)
class Machine:
    """This machine's hardware. `kind` is "cpu", or a key of _ACCELERATORS."""

    kind: str
    num_cores: int
    devices: Sequence[str] = ()


@dataclass(frozen=True)
class Share:
    """One engine's part of the machine. The user's own vLLM flags go after these, and so win."""

    environment: dict[str, str]
    vllm_flags: list[str] = field(default_factory=list)
    # Its accelerators, which other engines may have too.
    devices: frozenset[str] = frozenset()

    def applied_to(self, environment: dict[str, str]) -> dict[str, str]:
        """Adds this share's variables to a worker's environment.

        The user's own thread count wins. Their list of devices does not, as it is what was divided.
        """
        kept = {name: environment[name] for name in ["OMP_NUM_THREADS"] if name in environment}
        return environment | self.environment | kept


def this_machine() -> Machine:
    """Finds the cores and the accelerators that this process may use."""
    num_cores = len(os.sched_getaffinity(0))
    names = [path.name for path in Path("/dev").iterdir()]
    for kind, (pattern, variable) in _ACCELERATORS.items():
        count = sum(bool(re.fullmatch(pattern, name)) for name in names)
        visible = os.environ.get(variable, ",".join(map(str, range(count))))
        if count and (devices := [device for device in visible.split(",") if device]):
            return Machine(kind, num_cores, devices)
    return Machine("cpu", num_cores)


def ranks_per_engine(vllm_flags: Sequence[str]) -> int:
    """The product of the tensor, pipeline and data parallel sizes in these flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind in "tensor", "pipeline", "data":
        flags = f"--{kind}-parallel-size", f"--{kind}_parallel_size", f"-{kind[0]}p"
        parser.add_argument(*flags, type=int, default=1)
    try:
        sizes, _ = parser.parse_known_args(vllm_flags)
    except argparse.ArgumentError:
        return 1  # vLLM will say what is wrong with the flag.
    return max(1, math.prod(vars(sizes).values()))


def share(machine: Machine, ranks: Sequence[int]) -> list[Share]:
    """Divides the machine among engines. `ranks` has each engine's number of ranks."""
    if machine.kind == "cpu":
        threads = max(1, machine.num_cores // sum(ranks))
        return [Share({"OMP_NUM_THREADS": str(threads)})] * len(ranks)
    # A slot is a run of devices that fits the largest engine.
    num_slots = len(machine.devices) // max(ranks)
    if not num_slots:
        raise SetupError(
            f"an engine needs {max(ranks)} devices, and {len(machine.devices)} are here"
        )
    if sum(ranks) <= len(machine.devices):
        firsts = [sum(ranks[:index]) for index in range(len(ranks))]
        flags = []
    else:
        # Neighbours share, so that the roles stay apart: llm_datadist cannot link an NPU to itself.
        firsts = [index * num_slots // len(ranks) * max(ranks) for index in range(len(ranks))]
        fraction = _SHARED_DEVICE_MEMORY / math.ceil(len(ranks) / num_slots)
        flags = ["--gpu-memory-utilization", f"{fraction:.3f}"]
    variable = _ACCELERATORS[machine.kind][1]
    groups = (machine.devices[first : first + n] for first, n in zip(firsts, ranks, strict=True))
    return [Share({variable: ",".join(group)}, flags, frozenset(group)) for group in groups]
