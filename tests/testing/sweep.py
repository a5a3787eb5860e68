"""Counts the checks' wrong verdicts over ops, sizes, dtypes and seeds.

Run `PYTHONPATH=tests python -m testing.sweep`. The tests run a slice of it.
"""

import argparse
import itertools
from collections import Counter

import torch
from testing.checker_cases import OPS, first_order_bug, inputs_for, second_order_bug, times

from halfwise.testing import check_backward, check_consistency, check_double_backward


def passes(check, fn, inputs, seed):
    try:
        check(fn, inputs, seed=seed)
    except AssertionError as error:
        return False, str(error)
    return True, "passed"


def trials(name, size, dtype, seed):
    """Yield (kind of trial, whether the verdict was right, the message)."""
    torch.manual_seed(seed)
    fn, inputs = OPS[name][0], inputs_for(name, size, dtype)
    position, factor = seed % len(inputs), (1.05, 0.95)[seed // 2 % 2]
    for check in (check_double_backward, check_consistency):
        yield f"right op, {check.__name__}", *passes(check, fn, inputs, seed)
    wide = [t.double().requires_grad_() for t in inputs]
    output = fn(*wide)
    if not torch.autograd.grad(output, wide[position], torch.randn_like(output))[0].any():
        return  # No factor makes a zero wrong.
    for check, plant in (
        (check_backward, first_order_bug),
        (check_double_backward, second_order_bug),
    ):
        for where, in_float64 in (("in every type", True), ("in half only", False)):
            broken = plant(fn, position, times(factor, in_float64))
            passed, message = passes(check, broken, inputs, seed)
            is_right = not passed and "wrong" in message.splitlines()[0]
            yield f"5% off {where}, {check.__name__}", is_right, message


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 3, 40, 1000])
    parser.add_argument("--ops", nargs="+", default=list(OPS), choices=list(OPS))
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs, mistakes = Counter(), Counter()
    dtypes = torch.float16, torch.bfloat16
    for seed, name, size, dtype in itertools.product(seeds, options.ops, options.sizes, dtypes):
        for kind, is_right, message in trials(name, size, dtype, seed):
            runs[kind, dtype] += 1
            if not is_right:
                mistakes[kind, dtype] += 1
                print(f"{name}, size {size}, {dtype}, seed {seed}: {kind}: {message}", flush=True)
    for kind, dtype in sorted(runs, key=str):
        print(f"{kind}, {dtype}: {mistakes[kind, dtype]} wrong verdicts in {runs[kind, dtype]}")


if __name__ == "__main__":
    main()
