"""The group of processes that train together, as a framework or a launcher shows it. No framework is imported."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

# The variables in which each MPI gives the number of all ranks, and of this node's.
_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS")
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[?::1\]?)(:\d+)?")


class ProcessGroup(NamedTuple):
    """The processes that run this program together."""

    size: int
    #: How many of them are on this node, or 0 if that is not known.
    on_node: int
    #: What shows it, for messages.
    source: str


def process_group() -> ProcessGroup:
    """The group that a framework has formed, or else the one that a launcher started, or else this process alone."""
    return _from_torch() or _from_jax() or _from_launcher() or ProcessGroup(1, 1, "nothing")


def ranks_on_node() -> int:
    """How many ranks share this node's cores and memory."""
    group, launched = process_group(), _from_launcher()
    if launched is not None and launched.on_node and launched.size >= group.size:
        return launched.on_node
    if group.on_node or group.size == 1:
        return group.on_node or 1
    # Nothing says, as after `torch.multiprocessing.spawn`.
    master = os.environ.get("MASTER_ADDR")
    if master is not None and _LOOPBACK.fullmatch(master):
        return group.size
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and (gpus := int(cuda.device_count())):  # Counting them does not start CUDA.
        return min(group.size, gpus)
    return group.size if master is None and launched is None else 1


def _from_torch() -> ProcessGroup | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return ProcessGroup(distributed.get_world_size(), 0, "torch.distributed")


def _from_jax() -> ProcessGroup | None:
    # `jax.process_count()` would start JAX's back end, which the program may have yet to set up.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    size = getattr(state, "num_processes", None) or 1
    if size == 1:
        return None
    on_one_node = _LOOPBACK.fullmatch(getattr(state, "coordinator_address", None) or "")
    return ProcessGroup(size, size if on_one_node else 1, "jax.distributed")


def _from_launcher() -> ProcessGroup | None:
    """The group of the innermost launcher, since `srun` may start `torchrun` or `mpirun`."""
    on_node = _number_in("LOCAL_WORLD_SIZE")
    has_rank = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    if on_node or (has_rank and _number_in("WORLD_SIZE")):
        return ProcessGroup(max(_number_in("WORLD_SIZE"), on_node), on_node, "WORLD_SIZE")
    for size_variable, node_variable in _MPI_VARIABLES:
        if on_node := _number_in(node_variable):
            return ProcessGroup(max(_number_in(size_variable), on_node), on_node, "mpirun")
    return _from_slurm()


def _from_slurm() -> ProcessGroup | None:
    """The tasks that `srun` started. A batch script or an interactive shell is one process, whatever was allocated."""
    size = _number_in("SLURM_STEP_NUM_TASKS") or (_number_in("SLURM_NTASKS") if _number_in("SLURM_PROCID") else 0)
    if not size or "SLURM_PTY_PORT" in os.environ:
        return None
    names = "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"
    listed = next((os.environ[name] for name in names if name in os.environ), "")
    # "4(x2),3" stands for two nodes with four tasks, and one with three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))] or [0]
    return ProcessGroup(size, tasks[min(_number_in("SLURM_NODEID"), len(tasks) - 1)], "srun")


def _number_in(variable: str) -> int:
    """The whole number in an environment variable, or 0 if it holds none."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
