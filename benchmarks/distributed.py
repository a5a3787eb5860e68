"""Reducing on 2, 3 and 8 loopback ranks: error, bytes and time, beside PyTorch's own ways.

Bytes are what rank 0 wrote to its sockets, by Linux's /proc/self/io. Times need an idle core for
each rank, and say little about a real network.
"""

import argparse
import datetime
import os
import socket
import statistics
import tempfile
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import halfwise as hw


def averaged_by(hook, state):
    def average(tensor):
        bucket = types.SimpleNamespace(buffer=lambda: tensor, is_last=lambda: True)
        return hook(state, bucket).wait()

    return average


HOOKS = {
    "float32 all-reduce": averaged_by(default_hooks.allreduce_hook, None),
    "stock float16 hook": averaged_by(default_hooks.fp16_compress_hook, None),
    "halfwise float16": averaged_by(hw.distributed.reduce_hook, hw.distributed.Reducer("float16")),
}


def roundings(actual, exact, half):
    """Return the L2 error over that of rounding the exact result once, with no limit on range."""
    if not actual.isfinite().all():
        return "not finite"
    if not actual.any():
        return "all zero"
    fraction, exponent = torch.frexp(exact)
    best = torch.ldexp(fraction.to(half).double(), exponent)
    return f"{(actual - exact).norm() / (best - exact).norm():.2f}"


def exact_sum(tensor):
    total = tensor.double()
    dist.all_reduce(total)
    return total


def error_rows(ranks):
    noise = torch.randn(1 << 18)
    for half in torch.float16, torch.bfloat16:
        stock, ours, exact = noise.to(half), noise.to(half), exact_sum(noise.to(half))
        dist.all_reduce(stock)
        hw.distributed.all_reduce(ours)
        yield (
            f"sum of {str(half).removeprefix('torch.')}",
            roundings(stock, exact, half),
            roundings(ours, exact, half),
        )
    stock = (20_000 + 100 * noise).half()
    ours, exact = stock.clone(), exact_sum(stock) / ranks
    dist.all_reduce(stock)
    results = stock / ranks, hw.distributed.all_reduce(ours, op="mean")
    yield "mean of float16 near 20,000", *(roundings(r, exact, torch.float16) for r in results)
    for size in 1, 1e-9, 1e6:
        exact = exact_sum(noise * size) / ranks
        results = [hook(noise * size) for hook in list(HOOKS.values())[1:]]
        name = f"float16 hook, float32 gradients near {size:g}"
        yield name, *(roundings(result, exact, torch.float16) for result in results)


def bytes_written():
    path = Path("/proc/self/io")
    return int(path.read_text().split("wchar:")[1].split()[0]) if path.exists() else float("nan")


def cost_rows(elements, rounds):
    gradient = torch.randn(elements)
    costs = {name: [] for name in HOOKS}
    for _ in range(rounds + 1):  # In turn, so that a noisy machine treats them alike.
        for name, hook in HOOKS.items():
            bucket = gradient.clone()
            dist.barrier()
            written, start = bytes_written(), time.perf_counter()
            hook(bucket)
            dist.barrier()
            costs[name].append((bytes_written() - written, time.perf_counter() - start))
    for name, found in costs.items():
        sent, seconds = map(statistics.median, zip(*found[1:], strict=True))
        yield name, f"{sent / 1e6:.3f}", f"{seconds * 1e3:.1f}"


def measure(rank, ranks, folder, args):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    url = Path(folder, f"store-{ranks}").as_uri()
    dist.init_process_group("gloo", url, datetime.timedelta(seconds=120), ranks, rank)
    tables = {"errors": [*error_rows(ranks)], "costs": [*cost_rows(args.elements, args.rounds)]}
    for name, rows in tables.items() if rank == 0 else ():
        with Path(folder, name).open("a") as file:
            file.writelines(f"| {ranks} | {' | '.join(row)} |\n" for row in rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 8])
    parser.add_argument("--elements", type=int, default=25 * 2**20 // 4, help="DDP's bucket size")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.multiprocessing.set_forkserver_preload(["halfwise"])
    with tempfile.TemporaryDirectory() as folder:
        for ranks in args.ranks:
            torch.multiprocessing.start_processes(
                measure, (ranks, folder, args), ranks, start_method="forkserver"
            )
        print(f"PyTorch {torch.__version__}, gloo on loopback. Errors are in roundings.\n")
        print("| ranks | work | stock | halfwise |\n|---|---|---|---|")
        print(Path(folder, "errors").read_text())
        print(f"| on ranks | {args.elements:,} gradients by | MB sent by a rank | ms |")
        print("|---|---|---|---|")
        print(Path(folder, "costs").read_text(), end="")
