"""Finding this process's rank, and the other ranks, from what its launcher left behind."""

import atexit
import datetime
import functools
import importlib
import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

_STEP = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"
_JOB = "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"
_MPICH = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"
# The variables for the rank, the number of ranks, and the rank within a machine. The innermost
# launcher comes first: torchrun and mpirun may each run inside a Slurm job.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _STEP,
    _MPICH,
    _JOB,
)


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int


def init(
    backend: str | None = None, *, timeout: float | datetime.timedelta = 600.0
) -> torch.device:
    """Start the default process group, unless there is one, and return this rank's device.

    It works under `torchrun`, `mpirun` and `srun`, and alone as one rank.

    Args:
        backend: `"nccl"` by default where there is CUDA, else `"gloo"`, which picks the CPU.
        timeout: how many seconds to wait for the other ranks, now and in each collective.

    Raises:
        ValueError: the launcher's variables are wrong, or do not say where the ranks meet.
        RuntimeError: NCCL has no GPU for this rank, or the other ranks do not come in time.
    """
    if not isinstance(timeout, datetime.timedelta):
        timeout = datetime.timedelta(seconds=timeout)
    if timeout.total_seconds() <= 0:
        raise ValueError(f"timeout must be above zero, not {timeout.total_seconds():g} seconds.")
    if dist.is_initialized():
        has_gpu = torch.cuda.is_available() and "nccl" in dist.get_backend_config()
        return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    place = find_place(os.environ)
    if backend is None:
        backend = "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    device = torch.device("cpu")
    if "nccl" in backend.lower():
        device = torch.device("cuda", find_gpu(os.environ, place, torch.cuda.device_count()))
        torch.cuda.set_device(device)
    _arrange_clean_exit()
    if place.size == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
    else:
        url = meeting_point(os.environ, place.size)
        dist.init_process_group(backend, url, timeout, world_size=place.size, rank=place.rank)
    return device


@functools.cache
def _arrange_clean_exit() -> None:
    """Keep gloo's threads from aborting the process as it ends.

    In PyTorch 2.13 they take the GIL to free a collective's tensors, which is fatal during exit.
    """
    # Making an optimizer imports this, and its default arguments would then hold the group for
    # good. With no such holder, `destroy_process_group` joins the threads.
    importlib.import_module("torch.distributed.nn")
    # A DDP wrapper holds the group too. A join could hang on a dead rank, so sleep to free the GIL.
    atexit.register(time.sleep, 0.1)


def find_place(env: Mapping[str, str]) -> Place:
    """Return this process's place among the ranks."""
    launchers = list(_LAUNCHERS)
    if "MPI_LOCALRANKID" in env and "PMI_RANK" in env:
        launchers.remove(_STEP)  # MPICH starts its ranks from a step of one task per machine.
    if env.get("ENVIRONMENT") == "BATCH":
        launchers.remove(_JOB)  # A batch script runs once, however many tasks its job may start.
    for rank, size, local_rank in launchers:
        if rank in env and size in env:
            names = rank, size, local_rank if local_rank in env else rank
            if not all(env[n].isdecimal() for n in names) or int(env[rank]) >= int(env[size]):
                found = ", ".join(f"{name}={env[name]!r}" for name in dict.fromkeys(names))
                raise ValueError(f"Expected whole numbers with {rank} below {size}, not {found}.")
            return Place(*(int(env[name]) for name in names))
    if env.get("WORLD_SIZE", "1") != "1" or env.get("RANK", "0") != "0":
        raise ValueError("Only one of RANK and WORLD_SIZE is set. Set both, or neither.")
    return Place(0, 1, 0)


def find_gpu(env: Mapping[str, str], place: Place, gpus: int) -> int:
    """Return the index of this rank's GPU."""
    if gpus == 1:
        return 0  # Slurm can show each task its own GPU and no other.
    if gpus and not any(local_rank in env for _, _, local_rank in _LAUNCHERS):
        return place.rank % gpus
    if place.local_rank >= gpus:
        raise RuntimeError(
            f"NCCL needs a GPU for each rank, but local rank {place.local_rank} sees {gpus}. "
            'Start fewer ranks on this machine, or use init("gloo") for the CPU.'
        )
    return place.local_rank


def meeting_point(env: Mapping[str, str], size: int) -> str:
    """Return the URL at which the ranks find each other."""
    host, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT")
    if host and port:
        return "env://"  # This also finds the store that torchrun already runs.
    is_local = str(size) in (env.get("OMPI_COMM_WORLD_LOCAL_SIZE"), env.get("MPI_LOCALNRANKS"))
    env = env if is_local else _same_on_every_machine(env)
    job = [env.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
    number = zlib.crc32(" ".join(job).encode())
    folder = env.get("PMIX_SERVER_TMPDIR")
    if is_local and folder and env.get("PMIX_NAMESPACE") and not port:
        # Open MPI makes this folder for the job, so no port is needed and none can clash.
        return (Path(folder).absolute() / f"halfwise-{number}").as_uri()
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    host = host or ("127.0.0.1" if is_local else nodes and _first_host(nodes))
    port = port or (str(20000 + number % 10000) if any(job) else None)
    if not (host and port):
        raise ValueError(
            f"The {size} ranks cannot find each other. On each, set MASTER_ADDR to the host of "
            "rank 0 and MASTER_PORT to a free port there (with Open MPI: -x MASTER_ADDR=...)."
        )
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _same_on_every_machine(env: Mapping[str, str]) -> Mapping[str, str]:
    """Drop the variables of a Slurm step that only started `mpirun`'s daemons.

    Such a step need not span the ranks: Open MPI starts those on its own machine without one.
    """
    step = {"SLURM_STEP_ID", "SLURM_STEP_NODELIST"}
    if "OMPI_COMM_WORLD_SIZE" not in env:
        if "MPI_LOCALRANKID" not in env and "MPI_LOCALNRANKS" not in env:
            return env
        step.add("PMIX_NAMESPACE")  # Open MPI sets its own, but MPICH's ranks inherit the step's.
    return {name: value for name, value in env.items() if name not in step}


def _first_host(nodes: str) -> str:
    """Return `gpu03` for Slurm's `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
