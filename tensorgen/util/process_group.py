"""The group of processes that train together, as a framework or a launcher shows it. No framework is imported."""

from __future__ import annotations

import os
import re
import sys
from typing import Any, NamedTuple

KERAS = "keras.distribution"
# The variables in which each MPI gives the number of all ranks, the number of this node's, and this process's rank.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "MPI_LOCALNRANKS", "PMI_RANK"),
)
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[?::1\]?)(:\d+)?")


class ProcessGroup(NamedTuple):
    """The processes that run this program together."""

    size: int
    #: How many of them are on this node, or 0 if that is not known.
    on_node: int
    #: What shows it, for messages.
    source: str
    #: Which of them this process is, or None if that is not known.
    rank: int | None


def process_group() -> ProcessGroup:
    """The group that a framework has formed, or else the one that a launcher started, or else this process alone."""
    return _from_torch() or _from_jax() or _from_launcher() or ProcessGroup(1, 1, "the absence of a process group", 0)


def data_parallel_group() -> ProcessGroup:
    """The group that shares each epoch, for `rank="auto"`."""
    return formed_group() or process_group()


def formed_group() -> ProcessGroup | None:
    """The group that shares each epoch, if a framework has formed one.

    Keras comes first, since it alone knows which processes hold parts of one model, and so need the same batches.
    """
    return _from_keras() or _from_torch() or _from_jax()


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


def _from_keras() -> ProcessGroup | None:
    module = getattr(sys.modules.get("keras"), "distribution", None)
    distribution: Any = None if module is None else module.distribution()
    if getattr(distribution, "num_processes", 1) == 1:
        return None
    return ProcessGroup(distribution.num_data_shards, 0, KERAS, distribution.data_shard_id)


def _from_torch() -> ProcessGroup | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return ProcessGroup(distributed.get_world_size(), 0, "torch.distributed", distributed.get_rank())


def _from_jax() -> ProcessGroup | None:
    # `jax.process_count()` would start JAX's back end, which the program may have yet to set up.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    size = getattr(state, "num_processes", None) or 1
    if size == 1:
        return None
    on_one_node = _LOOPBACK.fullmatch(getattr(state, "coordinator_address", None) or "")
    return ProcessGroup(size, size if on_one_node else 1, "jax.distributed", getattr(state, "process_id", None))


def _from_launcher() -> ProcessGroup | None:
    """The group of the innermost launcher, since `srun` may start `torchrun` or `mpirun`.

    Users also set some of torchrun's variables themselves under another launcher, which then supplies the rest.
    """
    size, on_node, rank = _number_in("WORLD_SIZE"), _number_in("LOCAL_WORLD_SIZE"), _torchrun_rank()
    other = _from_mpi() or _from_slurm()
    has_rank = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    if not on_node and not (has_rank and size):
        return other
    if other is not None and other.size >= on_node and (not size or (rank is None and size == other.size)):
        return other._replace(on_node=on_node or other.on_node)
    return ProcessGroup(max(size, on_node), on_node, "WORLD_SIZE", rank)


def _from_mpi() -> ProcessGroup | None:
    for size_variable, node_variable, rank_variable in _MPI_VARIABLES:
        if on_node := _number_in(node_variable):
            return ProcessGroup(max(_number_in(size_variable), on_node), on_node, "mpirun", _rank_in(rank_variable))
    return None


def _torchrun_rank() -> int | None:
    """The rank in torchrun's variables. Lightning sets only the local rank, which is the rank on the first node."""
    rank = _rank_in("RANK")
    is_first_node = _rank_in("NODE_RANK") == 0 or _number_in("LOCAL_WORLD_SIZE") == _number_in("WORLD_SIZE")
    return _rank_in("LOCAL_RANK") if rank is None and is_first_node else rank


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
    on_node = tasks[min(_number_in("SLURM_NODEID"), len(tasks) - 1)]
    return ProcessGroup(size, on_node, "srun", _rank_in("SLURM_PROCID"))


def _rank_in(variable: str) -> int | None:
    """The whole number in an environment variable, or None if it holds none."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _number_in(variable: str) -> int:
    """The whole number in an environment variable, or 0 if it holds none."""
    return _rank_in(variable) or 0
