"""Compares the results of the working tree with those of a commit, by type and bit for bit.

It runs PyTorch's op samples and short training runs on both, and exits with 1 if any differ. The
commit is built once, into build/compare/. The working tree must be installed as editable.
"""

import argparse
import collections
import functools
import hashlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "b96d679"
SAMPLES_PER_OP = 4
LAYOUTS = "float32", "half", "first half"
POLICIES = [
    *itertools.product(["float32", "float16", "bfloat16"], ["float32", "master"]),
    ("bfloat16", "stochastic"),
]
OPTIMIZERS = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=1e-2),
    "SGD": functools.partial(torch.optim.SGD, lr=1e-2, momentum=0.9),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=1e-3),
}
STEPS, OVERFLOWING_STEP, ACCUMULATING_STEP = 6, 2, 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 32), nn.Linear(32, 10, bias=False)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens))[:, -1])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 16, 2, batch_first=True), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 10))


def conv_net():
    body = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(72, 10))


# Each model, and a function that draws a batch for it.
MODELS = {
    "mlp": (mlp, lambda: torch.randn(16, 8)),
    "transformer": (Transformer, lambda: torch.randint(10, (16, 12))),
    "conv": (conv_net, lambda: torch.randn(16, 3, 8, 8)),
    "lstm": (Recurrent, lambda: torch.randn(16, 6, 8)),
}


def train(model_name, optimizer_name, dtype, weights):
    import halfwise as hw

    torch.manual_seed(0)
    make, draw = MODELS[model_name]
    model, policy = make(), hw.Policy(dtype, weights=weights)
    batches = [(draw(), torch.randint(10, (16,))) for _ in range(STEPS + 1)]
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    model, optimizer = hw.prepare(model, optimizer, policy=policy)
    losses, steps = [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        for _ in range(2 if step == ACCUMULATING_STEP else 1):
            x, target = batches.pop()
            loss = F.cross_entropy(model(x), target)
            optimizer.backward(loss * 1e30 * 1e30 if step == OVERFLOWING_STEP else loss)
            losses.append(loss.detach())
        optimizer.step()
        steps.append(optimizer.last_step)
    state = hw.training.float32_state_dict(model)
    return {
        "applied": [step.applied for step in steps],
        "scales": [step.scale for step in steps],
        "losses": torch.stack(losses),
        "norms": torch.tensor([s.grad_norm for s in steps if s.applied], dtype=torch.float64),
        "weights": torch.cat([t.flatten() for t in state.values() if t.is_floating_point()]),
        "counters": [t.tolist() for t in state.values() if not t.is_floating_point()],
    }


def training_cases(wanted):
    for model, optimizer, policy in itertools.product(MODELS, OPTIMIZERS, POLICIES):
        group, case = f"training {'/'.join(policy)}", f"{model} {optimizer}"
        if wanted(f"{group} {case}"):
            yield group, case, functools.partial(train, model, optimizer, *policy)


def digest(tensor):
    """Return a hash of the tensor's shape and bits. Every NaN counts as the same."""
    values = tensor.detach().to_dense().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    if values.is_floating_point():
        values = values.double().masked_fill(values.isnan(), torch.nan)
    return hashlib.sha1(repr(values.shape).encode() + values.numpy().tobytes()).hexdigest()


def seed_like(output):
    """Return a gradient for an output. With all ones, a softmax's or a norm's would be zero."""
    if output.layout != torch.strided:
        return torch.ones_like(output)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(output.shape, generator=generator).bfloat16().to(output.dtype)


def op_cases(wanted):
    sys.path.append(str(ROOT / "tests" / "ops"))
    import op_database

    def run(op, sample, half, layout):
        outputs, grads = op_database.run(
            op, sample, half, op_database.LAYOUTS[layout], seed_like=seed_like
        )
        return {
            "types": [t if t is None else str(t.dtype) for t in (*outputs, *grads)],
            "outputs": [digest(t) for t in outputs],
            "gradients": [t if t is None else digest(t) for t in grads],
        }

    for op in op_database.op_db:
        group = f"op {op.full_name}"
        if not (wanted(group) and op_database.has_values(op)):
            continue
        torch.manual_seed(0)
        samples = op_database.samples_of(op, "cpu", SAMPLES_PER_OP)
        for (number, sample), half, layout in itertools.product(
            enumerate(samples), [torch.float16, torch.bfloat16], LAYOUTS
        ):
            case = f"sample {number}, {half}, {layout} inputs"
            yield group, case, functools.partial(run, op, sample, half, layout)


def record(options):
    """Run the cases on the halfwise that this process imports, and save their results."""
    import halfwise as hw

    home, path = map(Path, options.record)
    assert Path(hw.__file__).is_relative_to(home), f"Imported {hw.__file__}, which is not in {home}"
    assert hw.kernels.instruction_sets(), f"The kernels of {home} did not load"
    binary = Path(sys.modules["halfwise.kernels._native"].__file__)
    assert home == ROOT / "src" or binary.is_relative_to(home), f"{binary} is not in {home}"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    results = {}
    # The ops come last, because importing their database changes torch's global settings.
    for kind, cases in ("training", training_cases), ("ops", op_cases):
        if options.only in (None, kind):
            for group, case, run in cases(re.compile(options.match).search):
                try:
                    results[group, case] = run()
                except Exception as error:
                    results[group, case] = {"error": f"{type(error).__name__}: {error}"[:100]}
    torch.save(results, path)


def built(commit):
    """Return a folder in which the commit is installed, with its own kernels."""
    git = "git", "-C", ROOT
    name = subprocess.check_output([*git, "rev-parse", "--verify", f"{commit}^{{commit}}"])
    home = ROOT / "build" / "compare" / f"{name.decode().strip()}-{sys.implementation.cache_tag}"
    if not home.exists():
        print(f"Building {commit}. This takes a few minutes, once.", flush=True)
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as folder:
            source, target = Path(folder, "source.tar"), Path(folder, "installed")
            subprocess.check_call([*git, "archive", "--prefix=halfwise/", "-o", source, commit])
            pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
            subprocess.check_call([*pip, "--no-deps", "--target", target, source])
            target.rename(home)  # Last, so that an interrupted build is not taken for a whole one.
    return home


def results_of(home):
    """Return the results of the halfwise in `home`, from a process of its own."""
    flags, env = [], os.environ | {"PYTHONHASHSEED": "0"}
    if home != ROOT / "src":
        # An editable install's import hook beats PYTHONPATH. With -S, Python does not load it.
        flags, env["PYTHONPATH"] = ["-S"], os.pathsep.join([str(home), *sys.path])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.pt")
        command = [sys.executable, *flags, __file__, *sys.argv[1:], "--record", home, path]
        subprocess.check_call(command, env=env)
        return torch.load(path)


def differences(old, new):
    """Yield what differs between two results of a case, and the relative L2 distance or None."""
    if "error" in old or "error" in new:
        if ("error" in old) != ("error" in new):
            yield f"{old.get('error', 'ran')!r} -> {new.get('error', 'ran')!r}", None
        return
    for field, before in old.items():
        after = new[field]
        if not isinstance(before, torch.Tensor):
            if before != after:
                yield field, None
        elif (before.dtype, before.shape) != (after.dtype, after.shape):
            yield f"type or size of {field}", None
        elif digest(before) != digest(after):
            yield field, float((after - before).norm() / before.norm())


def report(old, new):
    """Print the differences, a group at a time, and return how many cases have any."""
    assert old.keys() == new.keys(), "The two processes ran different cases"
    cases = collections.defaultdict(list)
    distances = collections.defaultdict(lambda: collections.defaultdict(list))
    for group, case in old:
        for what, distance in (found := list(differences(old[group, case], new[group, case]))):
            distances[group][what] += [] if distance is None else [distance]
        if found:
            cases[group].append(case)
    totals = collections.Counter(group for group, _ in old)
    for group, names in cases.items():
        parts = [
            f"{what} (by up to {float(torch.tensor(found).max()):.1e})" if found else what
            for what, found in distances[group].items()
        ]
        print(f"{group}: {len(names)} of {totals[group]} cases, such as {names[0]}")
        print(f"    {', '.join(parts)}")
    broken = {key[0] for key in old if "error" in old[key] and "error" in new[key]}
    if broken:
        print(f"Not compared, since both raise: some cases of {', '.join(sorted(broken))}")
    count = sum(map(len, cases.values()))
    print(f"{count} of {len(old)} cases differ.")
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE, help="by default the last release")
    parser.add_argument("--only", choices=["ops", "training"])
    parser.add_argument(
        "--match",
        default="",
        metavar="REGEX",
        help="search names such as 'op nn.functional.gelu' and 'training float16/master lstm SGD'",
    )
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        return record(options)
    new = results_of(ROOT / "src")
    if not new:
        parser.error(f"no case matches {options.match!r}")
    return 1 if report(results_of(built(options.commit)), new) else 0


if __name__ == "__main__":
    sys.exit(main())
