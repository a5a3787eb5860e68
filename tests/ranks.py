"""Running checks on several loopback ranks. A pool starts once, and serves many tests."""

import datetime
import multiprocessing
import os
import runpy
import socket
import time
import traceback
import warnings

import torch
import torch.distributed as dist

import halfwise as hw

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}


class Pool:
    def __init__(self, size, folder, timeout=20):
        self.size, self._folder, self._timeout = size, folder, timeout
        self._processes, self._pipes, self._starts = [], [], 0

    def run(self, check, *args):
        """Call a test file's function on every rank, and fail if it fails on any."""
        for rank, (is_fine, result) in enumerate(self.outcomes(check, *args)):
            if not is_fine:
                self.close()  # Its collectives may be out of step.
                raise AssertionError(f"On rank {rank}:\n{result}")

    def outcomes(self, check, *args):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((check.__code__.co_filename, check.__name__, args))
        deadline = time.monotonic() + 90
        outcomes = [_answer(pipe, deadline) for pipe in self._pipes]
        failures = "\n".join(result for is_fine, result in outcomes if not is_fine)
        return [(is_fine, result if is_fine else failures) for is_fine, result in outcomes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        # The server imports torch once, and each rank is forked from it.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["halfwise", "torch._dynamo", "torch.distributed.fsdp"])
        self._starts += 1
        url = (self._folder / f"store-{self._starts}").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = theirs, url, rank, self.size, self._timeout
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()


def _answer(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else (False, "hung")
    except (EOFError, ConnectionError):
        return False, "died"


def _serve(pipe, url, rank, size, timeout):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("error", hw.PrecisionWarning)
    dist.init_process_group("gloo", url, datetime.timedelta(seconds=timeout), size, rank)
    files = {}
    while True:
        path, name, args = pipe.recv()
        try:
            if path not in files:
                files[path] = runpy.run_path(path)
            torch.manual_seed(0)
            pipe.send((True, files[path][name](*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def from_all(value, group=None):
    """Return every rank's value."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def assert_same_bits(*tensors, group=None):
    bits = [t.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes() for t in tensors]
    assert all(theirs == bits for theirs in from_all(bits, group))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
