"""`init`, under each launcher's variables."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import LOOPBACK, Pool, free_port

import halfwise as hw
from halfwise.distributed._launch import find_gpu, find_place, meeting_point


def start(ports, folder):
    rank = dist.get_rank()
    meet = [{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} for port in ports]
    slurm = {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_JOB_NODELIST": "127.0.0.[1]"}
    mpi = {f"OMPI_COMM_WORLD_{k}": v for k, v in [("RANK", rank), ("SIZE", 2), ("LOCAL_SIZE", 2)]}
    for env in (
        {"RANK": rank, "WORLD_SIZE": 2, **meet[0]},
        {**slurm, "MASTER_PORT": ports[1]},
        {**mpi, "PMIX_SERVER_TMPDIR": folder, "PMIX_NAMESPACE": "job"},
        {},
    ):
        dist.barrier()
        dist.destroy_process_group()
        with mock.patch.dict(os.environ, {key: str(value) for key, value in env.items()}):
            assert hw.distributed.init("gloo", timeout=20) == torch.device("cpu")
            assert hw.distributed.init() == torch.device("cpu")
        assert dist.get_rank() == (rank if env else 0)
        assert hw.distributed.all_reduce(torch.ones(1)).item() == (2 if env else 1)
    dist.destroy_process_group()
    lonely = {"RANK": "0", "WORLD_SIZE": "2", **meet[2 + rank]}
    with (
        mock.patch.dict(os.environ, {key: str(value) for key, value in lonely.items()}),
        pytest.raises(RuntimeError, match="Timed out"),
    ):
        hw.distributed.init("gloo", timeout=1)


def test_each_launcher_alone_and_a_rank_that_never_comes(tmp_path):
    pool = Pool(2, tmp_path)
    try:
        pool.run(start, [free_port() for _ in range(4)], tmp_path)
    finally:
        pool.close()


DESTROYED = """
group = weakref.ref(dist.group.WORLD)
torch.optim.SGD([torch.ones(1, requires_grad=True)])
dist.destroy_process_group()
assert group() is None
"""
# The callback runs on gloo's thread, and asks for the GIL again just after the script has ended.
STILL_BUSY = """
import atexit, threading, time
started, ended = threading.Event(), threading.Event()
atexit.register(ended.set)
def linger(_):
    started.set()
    ended.wait(2)
    time.sleep(0.02)
values = torch.ones(1 << 22)
gathered = [torch.empty_like(values)]
dist.all_gather(gathered, values, async_op=True).get_future().then(linger)
started.wait()
"""


@pytest.mark.parametrize("ending", [DESTROYED, STILL_BUSY], ids=["destroyed", "still busy"])
def test_gloo_threads_do_not_abort_the_exit(ending):
    start = "import sys, weakref, torch, torch.distributed as dist, halfwise as hw\n"
    command = [sys.executable, "-c", f"{start}hw.distributed.init('gloo'){ending}"]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_innermost_launcher_wins():
    slurm = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    assert find_place(slurm) == (1, 2, 0)
    assert find_place({**slurm, "SLURM_STEP_NUM_TASKS": "4"}) == (1, 4, 0)
    assert find_place({**slurm, "PMI_RANK": "2", "PMI_SIZE": "3"}) == (2, 3, 2)
    assert find_place({**slurm, "RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1"}) == (9, 16, 1)
    step = {**slurm, "SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "5", "PMI_SIZE": "8"}
    assert find_place({**step, "MPI_LOCALRANKID": "1"}) == (5, 8, 1)


def test_a_batch_script_without_srun_is_one_rank():
    script = {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    assert find_place(script) == (0, 1, 0)
    assert find_place({**script, "SLURM_STEP_NUM_TASKS": "4"}) == (0, 4, 0)


def test_each_rank_finds_its_gpu():
    env = {"RANK": "6", "WORLD_SIZE": "8"}
    assert find_gpu(env, find_place(env), 4) == 2
    env["LOCAL_RANK"] = "3"
    assert [find_gpu(env, find_place(env), gpus) for gpus in (1, 4)] == [0, 3]
    with pytest.raises(RuntimeError, match="local rank 3 sees 2"):
        find_gpu(env, find_place(env), 2)


@pytest.mark.parametrize(
    "env", [{"RANK": "2", "WORLD_SIZE": "2"}, {"RANK": "x", "WORLD_SIZE": "2"}, {"WORLD_SIZE": "2"}]
)
def test_wrong_variables_are_named(env):
    with pytest.raises(ValueError, match="WORLD_SIZE"):
        find_place(env)


def test_the_meeting_point():
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[03-05,09],big1"}
    assert meeting_point(job, 4).startswith("tcp://gpu03:2")
    assert meeting_point(job, 4) != meeting_point({**job, "SLURM_JOB_ID": "8"}, 4)
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        meeting_point({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 4)


@pytest.mark.parametrize("given", [{}, {"MASTER_ADDR": "n1"}, {"MASTER_PORT": "29500"}])
@pytest.mark.parametrize(
    "mpi",
    [
        {"OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "1", "PMIX_NAMESPACE": "job@1"},
        {"PMI_SIZE": "3", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"},
    ],
    ids=["Open MPI", "MPICH"],
)
def test_mpirun_in_a_slurm_job_meets_in_one_place_whichever_step_started_its_daemons(mpi, given):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", **mpi, **given}
    steps = [
        {"SLURM_STEP_ID": step, "SLURM_STEP_NODELIST": nodes, "PMIX_NAMESPACE": f"slurm.7.{step}"}
        for step, nodes in (("0", "n[2-3]"), ("1", "n3"))
    ]
    (url,) = {meeting_point(step | job, 3) for step in ({}, *steps)}
    assert url.startswith("tcp://n1:")


@pytest.mark.parametrize("mpi", [{}, {"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}])
def test_steps_that_hold_all_their_ranks_meet_apart(mpi):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_STEP_NODELIST": "n2", **mpi}
    first, second = (meeting_point({**job, "SLURM_STEP_ID": step}, 2) for step in "01")
    assert first != second
    assert first.startswith("tcp://127.0.0.1:" if mpi else "tcp://n2:")
